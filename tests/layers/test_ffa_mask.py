"""With a mask, a sample's result is what its real tokens alone would give."""

import onnxruntime
import pytest
import torch

from fgvc_layers import FFA
from fgvc_layers.functional import discrimination_scores, select_tokens
from tests import references
from tests.references import FLOATS, SIMILARITIES, assert_near

every_scorer = pytest.mark.parametrize("similarity", SIMILARITIES)
K = 4


def padded(real_counts=(12, 7, 3, 1, 0), count=12, channels=8, padding=torch.nan):
    """Tokens with `padding` in scattered positions, and their mask."""
    mask = torch.rand(len(real_counts), count).argsort() < torch.tensor(real_counts)[:, None]
    return (torch.randn(*mask.shape, channels) + 0.3).masked_fill(~mask[:, :, None], padding), mask


def best_real_tokens(tokens, mask, similarity):
    for sample, real in zip(tokens, mask, strict=True):
        order = references.scores(sample[real][None], similarity)[0].argsort(descending=True)
        yield sample[real][order[:K].to(sample.device)]


@every_scorer
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("padding", [0, 6e4, torch.nan, torch.inf])
def test_equals_the_real_tokens_alone(device_without_kernel, similarity, dtype, padding):
    tokens, mask = padded(padding=padding)
    tokens, mask = tokens.to(device_without_kernel, dtype), mask.to(device_without_kernel)
    kept, indices, scores = select_tokens(tokens, K, similarity, mask)

    assert torch.equal(scores, discrimination_scores(tokens, similarity, mask))
    assert (scores[~mask] == -torch.inf).all()
    assert all(len(set(row)) == K for row in indices.tolist())
    for b, best in enumerate(best_real_tokens(tokens, mask, similarity)):
        assert torch.equal(kept[b], torch.cat([best, best.new_zeros(K - len(best), 8)]))
        assert torch.equal(tokens[b, indices[b, : len(best)]], best)
        if len(best):
            assert_near(scores[b, mask[b]], references.scores(tokens[b, mask[b]][None], similarity)[0], 1e-4)


@every_scorer
@pytest.mark.parametrize(("count", "channels"), [(600, 8), (40, 9000)], ids=["L2 strips", "sample groups"])
def test_large_inputs_with_a_large_mean(similarity, count, channels):
    tokens, mask = padded((count - 1, count // 2, 3, 9), count, channels)
    scores = discrimination_scores(tokens + 100, similarity, mask)
    for sample, real, found in zip(tokens + 100, mask, scores, strict=True):
        assert_near(found[real], references.scores(sample[real][None], similarity)[0], 1e-4)


@every_scorer
def test_the_mean_and_its_gradient_count_real_tokens_only(similarity):
    tokens, mask = padded()
    kept = best_real_tokens(tokens.requires_grad_(), mask, similarity)
    expected = torch.stack([best.sum(0) / max(len(best), 1) for best in kept])
    actual, grad = FFA(K, similarity, "mean")(tokens, mask), torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, tokens, grad) for y in (actual, expected)))


@every_scorer
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("reduce", ["none", "mean", "flatten"])
@pytest.mark.parametrize("sample", [1, 3], ids=["seven real", "one real"])
def test_a_bad_real_token_still_shows(similarity, value, reduce, sample):
    tokens, mask = padded()
    tokens[sample, mask[sample].nonzero()[0], 0] = value
    finite = FFA(K, similarity, reduce)(tokens, mask=mask).flatten(1).isfinite().all(1)
    assert finite.tolist() == [b != sample for b in range(5)]


@pytest.mark.parametrize("reduce", ["none", "mean"])
def test_a_mask_covers_the_patches_of_a_map_or_of_tokens_with_a_prefix(reduce):
    tokens, mask = padded()
    expected, nhwc = FFA(K, reduce=reduce)(tokens, mask), tokens.view(5, 3, 4, 8)
    for options, x, its_mask in [
        ({"input_fmt": "NHWC"}, nhwc, mask.view(5, 3, 4)),
        ({}, nhwc.permute(0, 3, 1, 2).contiguous(), mask.view(5, 3, 4)),
        ({}, nhwc.permute(0, 3, 1, 2), mask),
        ({"num_prefix_tokens": 2}, torch.cat([torch.randn(5, 2, 8), tokens], 1), mask),
    ]:
        layer = FFA(K, reduce=reduce, **options)
        assert torch.equal(layer(x, its_mask), expected)
        assert torch.equal(layer.select(x, its_mask).scores.isfinite(), mask)


def through_onnx(layer, inputs, folder):
    torch.onnx.export(layer, inputs, folder / "ffa.onnx", input_names=["x", "mask"], verbose=False)
    session = onnxruntime.InferenceSession(folder / "ffa.onnx")
    return lambda x, mask: torch.from_numpy(session.run(None, {"x": x.numpy(), "mask": mask.numpy()})[0])


TOOLS = {
    "compile": lambda layer, *_: torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"),
    "fx": lambda layer, *_: torch.fx.symbolic_trace(layer),
    "vmap": lambda layer, *_: lambda x, mask: torch.func.vmap(layer)(x[:, None], mask[:, None])[:, 0],
    "export": lambda layer, inputs, _: torch.export.export(layer, inputs).module(),
    "onnx": through_onnx,
}


@every_scorer
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.filterwarnings("error:.*batching rule")
def test_a_traced_layer_takes_other_masks(similarity, tool, tmp_path):
    def inputs(real_counts):
        tokens, mask = padded(real_counts)
        return tokens.view(5, 3, 4, 8), mask.view(5, 3, 4)

    torch.compiler.reset()
    layer, (x, mask) = FFA(K, similarity, "mean", input_fmt="NHWC").eval(), inputs((0, 1, 3, 7, 12))
    x[4, 0, 0, 0] = torch.nan
    traced = TOOLS[tool](layer, inputs((12,) * 5), tmp_path)
    torch.testing.assert_close(traced(x, mask), layer(x, mask), equal_nan=True)


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (torch.ones(2, 12), TypeError, r"bool.*got torch.float32; use .bool\(\)"),
        (torch.ones(2, 3, 4).long(), TypeError, "bool.*got torch.int64"),
        ([[True] * 12] * 2, TypeError, "bool tensor.*got list"),
        (torch.ones(2, 13).bool(), ValueError, r"\(2, 12\).*got \(2, 13\).*prefix"),
        (torch.ones(2, 4, 3).bool(), ValueError, r"got \(2, 4, 3\)"),
        (torch.ones(1, 3, 4).bool(), ValueError, r"got \(1, 3, 4\)"),
        (torch.ones(12).bool(), ValueError, r"got \(12,\)"),
    ],
)
def test_bad_masks(mask, error, message):
    with pytest.raises(error, match=message):
        FFA(2)(torch.ones(2, 5, 3, 4), mask)
