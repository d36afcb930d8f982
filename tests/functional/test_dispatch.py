import re
import subprocess
import sys

import pytest
import torch

from fgvc_layers import FFA, JigsawShuffle, PMGStageHead
from fgvc_layers.functional import dispatch
from tests.conftest import HAS_CUDA, LAUNCHERS
from tests.references import SIMILARITIES, laid_out

DEVICE = "cuda" if HAS_CUDA else "cpu"


def run_every_layer(dtype=torch.float32):
    x = torch.randn(2, 4, 4, 4, device=DEVICE, dtype=dtype)
    for similarity in SIMILARITIES:
        FFA(2, similarity)(x.requires_grad_()).sum().backward()
        FFA(2, similarity)(x.repeat(1, 1, 5, 5))
    JigsawShuffle(2)(x)
    PMGStageHead(4, 2, 4, 4).to(x)(x).sum().backward()


def test_the_layers_reach_every_kernel(launches):
    run_every_layer()
    assert set(launches) == {name for names in LAUNCHERS.values() for name in names}


def test_one_switch_forces_the_pytorch_form(launches, monkeypatch):
    monkeypatch.setenv("FGVC_LAYERS_NO_KERNELS", "1")
    run_every_layer()
    assert launches == []


def test_float64_stays_in_pytorch(launches):
    run_every_layer(torch.float64)
    assert launches == ["ranks"]  # of the jigsaw's own float32 draws


@pytest.mark.parametrize("missing", ["triton", "C compiler"])
def test_a_gpu_without_triton_or_its_compiler_uses_pytorch(missing, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert dispatch.runs_triton.__wrapped__(torch.device("cuda"))
    if missing == "triton":
        monkeypatch.setitem(sys.modules, "triton", None)
    else:
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", "")
    assert not dispatch.runs_triton.__wrapped__(torch.device("cuda"))


def test_the_core_needs_neither_triton_nor_the_train_extra():
    program = """
import sys
sys.modules.update(dict.fromkeys(["triton", "accelerate", "matplotlib", "typer", "onnx", "scipy"]))
import torch, fgvc_layers
print(tuple(fgvc_layers.FFA(2)(torch.ones(1, 3, 4)).shape), "fgvc_layers.kernels" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "(1, 2, 4) False"


@pytest.mark.parametrize("layout", ["dense", "permuted", "sliced"])
def test_each_operator_agrees_with_its_fake(device, layout):
    ops = torch.ops.fgvc_layers
    tokens = laid_out(torch.randn(2, 6, 5, device=device), layout)
    images = laid_out(torch.randn(2, 3, 5, 6, device=device), layout)
    vector = torch.rand(5, device=device)
    pooled, place, standardised, mean, variance = ops.norm_relu_max(tokens, vector, vector, None, None, 1e-5)
    backward = (tokens, pooled, pooled, place, standardised, vector, mean, variance, 1e-5)
    for op, args in [
        *((ops.scores, (tokens, similarity)) for similarity in SIMILARITIES),
        *((ops.select, (tokens, 3, scorer, mean)) for scorer in ("distance", "l2") for mean in (False, True)),
        (ops.select_backward, (tokens, torch.rand(2, 9, device=device).argsort()[:, :6], 9, True)),
        (ops.select_backward, (pooled, torch.rand(2, 9, device=device).argsort()[:, :6], 9, False)),
        (ops.ranks, (torch.rand(2, 4, device=device),)),
        (ops.jigsaw, (images, torch.rand(2, 4, device=device).argsort(), 2, 2)),
        (ops.norm_relu_max, (tokens, vector, vector, None, None, 1e-5)),
        (ops.norm_relu_max, (tokens, vector, vector, mean, variance, 1e-5)),
        (ops.norm_relu_max_backward, (*backward, True)),
        (ops.norm_relu_max_backward, (*backward, False)),
    ]:
        torch.library.opcheck(op.default, args, test_utils=("test_schema", "test_faketensor"))
        fake = op(
            *(
                torch.empty_strided(a.shape, a.stride(), dtype=a.dtype, device="meta")
                if torch.is_tensor(a)
                else a
                for a in args
            )
        )
        real = op(*args)
        for a, b in zip(*((x,) if torch.is_tensor(x) else x for x in (fake, real)), strict=True):
            assert a.stride() == b.stride(), op


def test_a_compiled_graph_has_our_operators_only_where_kernels_run(device):
    torch.compiler.reset()
    head, graphs = PMGStageHead(4, 2, 4, 4).to(device).eval(), []

    def layers(x):
        return FFA(2)(x), JigsawShuffle(2)(x), head(x)

    def backend(graph, _):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    x = torch.randn(2, 4, 4, 4, device=device)
    with torch.no_grad():
        torch.compile(layers, backend=backend, fullgraph=True)(x)
    found = set(re.findall(r"ops.fgvc_layers.(\w+)", graphs[0]))
    assert found == ({"select", "ranks", "jigsaw", "norm_relu_max"} if dispatch.uses_kernel(x) else set())
