import functools
import re
import subprocess
import sys

import pytest
import torch

from fgvc_layers import FFA, JigsawShuffle, PMGStageHead
from fgvc_layers.layers import dispatch, stage_head
from fgvc_layers.layers.dispatch import triton_runs_on
from tests import references
from tests.conftest import DEVICE
from tests.references import SIMILARITIES, assert_near


def run_every_layer(dtype=torch.float32):
    x = torch.randn(2, 4, 4, 4, device=DEVICE, dtype=dtype)
    for similarity in SIMILARITIES:
        FFA(2, similarity)(x.requires_grad_()).sum().backward()
    JigsawShuffle(2)(x)
    PMGStageHead(4, 2, 4, 4).to(x)(x).sum().backward()


def test_the_layers_reach_every_kernel(launches):
    run_every_layer()
    assert launches == ["score_topk", "score_topk", "move_tiles", "norm_relu_max", "norm_relu_max_backward"]


def test_one_switch_forces_pytorch(launches, monkeypatch):
    monkeypatch.setenv("FGVC_LAYERS_NO_KERNELS", "1")
    run_every_layer()
    assert launches == []


def test_float64_stays_in_pytorch(launches):
    run_every_layer(torch.float64)
    assert launches == []


def test_the_head_fuses_from_a_size_up(launches, monkeypatch):
    norm = stage_head.NormReluMax(4, device=DEVICE)
    monkeypatch.setattr(stage_head, "FUSED_ELEMENTS", 2 * 4 * 3 * 3)
    norm(torch.randn(2, 4, 3, 2, device=DEVICE))
    assert launches == []
    norm(torch.randn(2, 4, 3, 3, device=DEVICE))
    assert launches == ["norm_relu_max"]


@pytest.fixture
def as_if_on_a_gpu(launches, monkeypatch):
    """Asks a fresh copy of the real `triton_runs_on` about a recent GPU, whatever device a tensor is on."""
    runs_on = functools.cache(triton_runs_on.__wrapped__)
    monkeypatch.setattr(dispatch, "triton_runs_on", lambda device: runs_on(torch.device("cuda", 0)))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.cuda, "device", NoDevice)


class NoDevice(torch.cuda.device):
    def __init__(self, device):
        super().__init__(-1)


def test_a_gpu_with_a_working_triton_uses_it(as_if_on_a_gpu, launches):
    FFA(2)(torch.randn(2, 5, 4, device=DEVICE))
    assert launches == ["score_topk"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lacking", ["triton", "a recent card", "CUDA"])
def test_other_gpus_use_pytorch_in_silence(as_if_on_a_gpu, launches, monkeypatch, lacking):
    if lacking == "triton":
        monkeypatch.setitem(sys.modules, "triton", None)
    elif lacking == "CUDA":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    else:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    FFA(2)(torch.randn(2, 5, 4, device=DEVICE))
    assert launches == []


def test_a_triton_that_cannot_launch_gives_one_warning_and_the_right_result(
    as_if_on_a_gpu, launches, monkeypatch
):
    def fail(*args, **options):
        raise subprocess.CalledProcessError(1, "gcc")

    monkeypatch.setattr("fgvc_layers.kernels.tiling.empty_kernel.run", fail)
    tokens = torch.randn(2, 9, 4, device=DEVICE)
    with pytest.warns(UserWarning, match="Triton cannot run here.*gcc") as caught:
        scores, _ = FFA(2).select(tokens).scores, run_every_layer()
    assert (len(caught), launches) == (1, [])
    assert_near(scores, references.scores(tokens, "cosine"), 1e-5)


def test_the_core_needs_neither_triton_nor_the_train_extra():
    program = """
import sys
sys.modules.update(dict.fromkeys(["triton", "accelerate", "matplotlib", "typer", "onnx", "scipy"]))
import torch, fgvc_layers
print(tuple(fgvc_layers.FFA(2)(torch.ones(1, 3, 4)).shape), "fgvc_layers.kernels" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "(1, 2, 4) False"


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
    assert found == ({"score_topk", "move_tiles", "norm_relu_max"} if dispatch.use_triton(x) else set())
