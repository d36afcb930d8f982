"""What only kernels can get wrong. The `device` fixture also runs each layer's tests through them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fgvc_layers.kernels
from fgvc_layers import FFA
from fgvc_layers.functional import jigsaw, norm_pool, select_tokens, selection, similarity, tiles
from fgvc_layers.kernels.launching import launch
from fgvc_layers.layers.norm_relu_max import NormBeforeMax
from tests import references
from tests.conftest import HAS_CUDA
from tests.references import SIMILARITIES, assert_near, laid_out

DEVICE = "cuda" if HAS_CUDA else "cpu"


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
    assert {name for name, *_ in variants} == set(re.findall(r"def (_\w+_kernel)\(", source))
    assert [name for name, _, spilled in variants if int(spilled) > 16] == []  # ptxas may park a few words


@pytest.mark.parametrize("layout", ["dense", "permuted", "sliced"])
def test_each_kernel_equals_its_pytorch_form(launches, layout, monkeypatch):
    tokens = laid_out(torch.randn(19, 37, 70, device=DEVICE), layout)
    weight, bias = torch.randn(2, 70, device=DEVICE)
    pooled, place, standardised, *moments = norm_pool.pool_then_normalise(
        tokens, weight, bias, None, None, 1e-5
    )
    backward = (torch.randn_like(pooled), pooled, place, standardised, weight, *moments, 1e-5)
    scores, places = torch.randn(2, 37, device=DEVICE), torch.rand(2, 300, device=DEVICE).argsort()[:, :37]
    for function, args in [
        (similarity.cosine_scores, (tokens,)),
        (similarity.distance_scores, (tokens,)),
        (similarity.l2_scores, (tokens, 1e-4, 1.0)),
        *((selection.top_tokens, (tokens[:2], scores, 35, mean)) for mean in (False, True)),
        (selection.score_and_keep, (tokens[:2], 35, "cosine", False)),
        (selection.score_and_keep, (tokens[:2], 5, "distance", True)),
        (selection.spread_tokens, (tokens[:2], places, 300, layout == "dense")),
        (selection.spread_tokens, (tokens[:2, 0], places, 300, layout != "dense")),
        (tiles.ranks, (tokens[:2, :3].round(),)),
        (tiles.move_tiles, (tokens[None], torch.rand(1, 12, device=DEVICE).argsort(), 3, 4, 0, 1, 17)),
        (norm_pool.pool_then_normalise, (tokens, weight, bias, None, None, 1e-5)),
        (norm_pool.pool_then_normalise, (tokens, weight, bias, *moments, 1e-5)),
        (norm_pool.spread_gradient, (tokens, *backward, True)),
        (norm_pool.spread_gradient, (tokens, *backward, False)),
    ]:
        launches.clear()
        with monkeypatch.context() as patch:
            patch.setenv("FGVC_LAYERS_NO_KERNELS", "1")
            expected = function(*args)
        torch.testing.assert_close(function(*args), expected, rtol=1e-4, atol=1e-5)
        assert launches == [function.__name__]


@pytest.mark.parametrize("reduce", ["none", "mean"])
@pytest.mark.parametrize("scorer", ["cosine", "distance"])
@pytest.mark.parametrize(("side", "forward_launches"), [(14, 1), (17, 3)])
def test_ffa_launches_nothing_but_its_few_kernels(
    launches, monkeypatch, side, forward_launches, scorer, reduce
):
    x, launched = torch.randn(2, 64, side, side, device=DEVICE, requires_grad=True), []
    for module in ("few_tokens", "similarity", "selection"):
        monkeypatch.setattr(f"fgvc_layers.kernels.{module}.launch", lambda *args, **_: launched.append(args))
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        output = FFA(30, scorer, reduce)(x)
        assert len(launched) == forward_launches
        torch.autograd.grad(output, x, output.detach())
    assert len(launched) == forward_launches + 1
    operations = {event.name for event in trace.events() if event.name.startswith("aten::")}
    free = "aten::(new_)?(empty|as_strided|view|permute|flatten|reshape|_reshape_alias|detach)"
    assert operations
    assert [name for name in operations if not re.match(free, name)] == []
    holds_tokens = any(tensor.shape == (2, 30, 64) for _, _, tensors, *_ in launched for tensor in tensors)
    assert holds_tokens == (reduce == "none")


def test_tile_numbers_out_of_range_are_clamped(launches):
    planes = torch.arange(4.0, device=DEVICE).view(1, 1, 2, 2)
    permutation = torch.tensor([[-(2**40), 2**40, 4, -1]], device=DEVICE)
    assert tiles.move_tiles(planes, permutation, 2, 2, 0, 0, 1).flatten().tolist() == [0, 3, 3, 0]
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
    for scorer in SIMILARITIES:
        whole, alone = select_tokens(tokens, 4, scorer), select_tokens(last, 4, scorer)
        assert_near(whole.scores[-1:], alone.scores, 1e-5)
        assert torch.equal(whole.tokens[-1], last[0, whole.indices[-1]])

    permutation = torch.rand(len(tokens), 4, device="cuda").argsort()
    assert torch.equal(
        jigsaw(tokens[:, None], 2, permutation)[-1:], jigsaw(last[:, None], 2, permutation[-1:])
    )

    norm = NormBeforeMax(shape[1]).cuda().eval()
    maps = [x[..., None].requires_grad_() for x in (tokens, last)]
    pooled = [norm(x) for x in maps]
    whole, alone = torch.autograd.grad([result.sum() for result in pooled], maps)
    assert torch.equal(pooled[0][-1:], pooled[1])
    assert torch.equal(whole[-1:], alone)
    assert "spread_gradient" in launches


def test_tokens_too_wide_for_the_kernels_are_scored_in_pytorch(launches):
    tokens = torch.randn(1, 64, 8193, device=DEVICE)
    assert_near(select_tokens(tokens, 2).scores, references.scores(tokens, "cosine"), 1e-4)
    assert launches == ["top_tokens"]


def test_a_remembered_launch_serves_only_arguments_of_its_kind():
    compiled_for, replayed = [], []

    class Kernel:
        fn, arg_names = object(), ("x", "count", "BLOCK")

        def __getitem__(self, grid):
            return lambda *args, **_: (
                compiled_for.append(args) or {(*grid, 1, 1): lambda *args: replayed.append(args)}
            )

    values = torch.zeros(16)
    calls = [(values, 4, 8), (values[1:], 4, 8), (values.half(), 4, 8), (values, 4.0, 8), (values, 4, 16)]
    for x, count, block in calls:
        launch(Kernel(), 2, (x,), count, BLOCK=block)
    assert (len(compiled_for), replayed) == (len(calls), [])
    fresh = torch.ones(16)
    launch(Kernel(), 2, (fresh,), 4, BLOCK=8)
    assert (len(compiled_for), replayed) == (len(calls), [(fresh, 4, 8)])


@pytest.mark.cuda
@pytest.mark.parametrize("scorer", SIMILARITIES)
def test_a_real_remembered_launch_serves_no_other_alignment_or_dtype(launches, scorer):
    values = torch.randn(2 * 32 * 64 + 1, device=DEVICE)
    for flat in (values[:-1], values[1:], values[:-1].half(), values[:-1] * 2):
        tokens = flat.view(2, 32, 64)
        kept, indices, scores = select_tokens(tokens, 4, scorer)
        assert_near(scores, references.scores(tokens, scorer), 1e-4)
        assert torch.equal(kept, tokens.take_along_dim(indices[:, :, None], 1))


@pytest.mark.cuda
@pytest.mark.parametrize("scorer", SIMILARITIES)
@pytest.mark.parametrize("layout", ["dense", "permuted"])
def test_a_full_card_repeats_exactly_in_little_memory(scorer, layout):
    tokens = laid_out(torch.randn(16, 12544, 128, device="cuda", dtype=torch.bfloat16), layout)
    torch.cuda.reset_peak_memory_stats()
    before, first = torch.cuda.memory_allocated(), select_tokens(tokens, 30, scorer)
    assert torch.cuda.max_memory_allocated() - before < 0.1 * tokens.nbytes
    assert torch.equal(first.scores.gather(1, first.indices), first.scores.topk(30).values)
    assert_near(first.scores[-1:], select_tokens(tokens[-1:].double(), 30, scorer).scores, 1e-5)
    for _ in range(10):
        torch.testing.assert_close(select_tokens(tokens, 30, scorer), first, rtol=0, atol=0)
