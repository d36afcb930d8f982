"""What only kernels can get wrong. The `device` fixture also runs each layer's tests through them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fgvc_layers.kernels
from fgvc_layers.functional import jigsaw, select_tokens
from fgvc_layers.layers.stage_head import NormReluMax
from tests import references
from tests.conftest import DEVICE
from tests.references import assert_near, laid_out

ops = torch.ops.fgvc_layers
SCORERS = ["cosine", "distance"]


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_kernel_compiles_ahead_of_time(architecture):
    pytest.importorskip("triton")
    compiled = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.compile_all", architecture],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        text=True,
    )
    source = "".join(path.read_text() for path in Path(fgvc_layers.kernels.__file__).parent.glob("*.py"))
    variants = [line.split() for line in compiled.splitlines()]
    assert {name for name, *_ in variants} == set(re.findall(r"def (\w+_kernel)\(", source))
    assert [name for name, _, spilled in variants if int(spilled) > 16] == []  # ptxas may park a few words


@pytest.mark.parametrize("layout", ["dense", "permuted", "sliced"])
def test_each_operator_passes_opcheck(launches, layout):
    tokens = laid_out(torch.randn(2, 6, 5, device=DEVICE), layout)
    planes = laid_out(torch.randn(2, 3, 5, 6, device=DEVICE), layout).requires_grad_()
    weight, bias = torch.randn(2, 5, device=DEVICE)
    pooled, *saved = ops.norm_relu_max(tokens, weight, bias, None, None, 1e-5)
    learned = [tensor.detach().requires_grad_() for tensor in (tokens, weight, bias)]
    backward = (tokens, torch.randn_like(pooled), weight, pooled, *saved, 1e-5)
    for op, args in [
        (ops.score_topk, (tokens, 3, True)),
        (ops.score_topk, (tokens, 3, False)),
        (ops.move_tiles, (planes, torch.rand(2, 4, device=DEVICE).argsort(), 2, 2, 0, 0, 2, 3)),
        (ops.norm_relu_max, (*learned, None, None, 1e-5)),
        (ops.norm_relu_max, (*learned, *saved[-2:], 1e-5)),
        (ops.norm_relu_max_backward, (*backward, True)),
        (ops.norm_relu_max_backward, (*backward, False)),
    ]:
        torch.library.opcheck(op.default, args)


@pytest.mark.parametrize("layout", ["dense", "permuted", "sliced"])
@pytest.mark.parametrize("training", [True, False])
def test_the_heads_kernel_over_several_blocks_of_samples(launches, layout, training):
    x = laid_out(torch.randn(19, 70, 6, 7, device=DEVICE), layout).requires_grad_()
    norm = NormReluMax(70, device=DEVICE).train(training)
    torch.nn.init.normal_(norm.weight)
    results, grad = (norm(x).flatten(1), references.norm_relu_max(x, norm)), torch.randn(19, 70).to(x)
    actual, expected = ((y, *torch.autograd.grad(y, [x, *norm.parameters()], grad)) for y in results)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert launches == ["norm_relu_max", "norm_relu_max_backward"]


def test_tile_numbers_out_of_range_are_clamped(launches):
    planes = torch.arange(4.0, device=DEVICE).view(1, 1, 2, 2)
    permutation = torch.tensor([[-(2**40), 2**40, 4, -1]], device=DEVICE)
    assert ops.move_tiles(planes, permutation, 2, 2, 0, 0, 1, 1).flatten().tolist() == [0, 3, 3, 0]
    assert launches == ["move_tiles"]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "shape", [(70_000, 16, 8), (2100, 1024, 1024)], ids=["batch over 65535", "over 2^31"]
)
def test_large_inputs_are_right_at_their_far_end(launches, shape):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    tokens = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    last = tokens[-1:].clone()
    for scorer in SCORERS:
        whole, alone = select_tokens(tokens, 4, scorer), select_tokens(last, 4, scorer)
        assert_near(whole.scores[-1:], alone.scores, 1e-5)
        assert torch.equal(whole.tokens[-1], last[0, whole.indices[-1]])

    permutation = torch.rand(len(tokens), 4, device="cuda").argsort()
    assert torch.equal(
        jigsaw(tokens[:, None], 2, permutation)[-1:], jigsaw(last[:, None], 2, permutation[-1:])
    )

    norm = NormReluMax(shape[1]).cuda().eval()
    maps = [x[..., None].requires_grad_() for x in (tokens, last)]
    pooled = [norm(x) for x in maps]
    whole, alone = torch.autograd.grad([result.sum() for result in pooled], maps)
    assert torch.equal(pooled[0][-1:], pooled[1])
    assert torch.equal(whole[-1:], alone)
    assert set(launches) == {"score_topk", "move_tiles", "norm_relu_max", "norm_relu_max_backward"}


@pytest.mark.parametrize("scorer", SCORERS)
@pytest.mark.parametrize(("channels", "expected"), [(1, ["score_topk"]), (8192, ["score_topk"]), (8193, [])])
def test_the_kernel_takes_from_one_channel_to_8192(launches, scorer, channels, expected):
    tokens = torch.randn(1, 200 if channels == 1 else 9, channels, device=DEVICE)
    assert_near(select_tokens(tokens, 2, scorer).scores, references.scores(tokens, scorer), 1e-4)
    assert launches == expected


@pytest.mark.parametrize("scorer", SCORERS)
def test_one_shape_at_other_alignments_and_dtypes(launches, scorer):
    values = torch.randn(2 * 32 * 64 + 1, device=DEVICE)
    for flat in (values[:-1], values[1:], values[:-1].half(), values[:-1] * 2):
        tokens = flat.view(2, 32, 64)
        kept, indices, scores = select_tokens(tokens, 4, scorer)
        assert_near(scores, references.scores(tokens, scorer), 1e-4)
        assert torch.equal(kept, tokens.take_along_dim(indices[:, :, None], 1))
    assert launches == ["score_topk"] * 4


@pytest.mark.cuda
@pytest.mark.parametrize("scorer", SCORERS)
@pytest.mark.parametrize("layout", ["dense", "permuted"])
def test_a_full_card_repeats_exactly_in_little_memory(launches, scorer, layout):
    tokens = laid_out(torch.randn(16, 12544, 128, device="cuda", dtype=torch.bfloat16), layout)
    torch.cuda.reset_peak_memory_stats()
    before, first = torch.cuda.memory_allocated(), select_tokens(tokens, 30, scorer)
    assert torch.cuda.max_memory_allocated() - before < 0.1 * tokens.nbytes
    assert torch.equal(first.scores.gather(1, first.indices), first.scores.topk(30).values)
    assert_near(first.scores[-1:], select_tokens(tokens[-1:].double(), 30, scorer).scores, 1e-5)
    for _ in range(10):
        torch.testing.assert_close(select_tokens(tokens, 30, scorer), first, rtol=0, atol=0)
    assert launches == ["score_topk"] * 11
