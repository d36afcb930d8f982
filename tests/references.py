"""Slow, obvious definitions in float64, which share no code with the library."""

import itertools

import torch
from hypothesis import strategies as st

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
SIMILARITIES = ["cosine", "l2", "distance"]
layouts = st.sampled_from(["dense", "permuted", "sliced"])


def laid_out(x, layout):
    """The same values with other strides: second axis innermost, or with gaps and an offset."""
    if layout == "permuted":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "sliced":
        return x.new_zeros(*x.shape[:-2], x.shape[-2] + 1, 2 * x.shape[-1])[..., 1:, ::2].copy_(x)
    return x


def scores(tokens, similarity):
    tokens = tokens.detach().double().cpu()
    result = torch.zeros(tokens.shape[:2], dtype=torch.float64)
    for b, i in itertools.product(*map(range, tokens.shape[:2])):
        token, others = tokens[b, i], tokens[b]
        distances = (others - token).norm(dim=1)
        if similarity == "cosine":
            sims = (others @ token / (others.norm(dim=1) * token.norm())).nan_to_num(0)
        elif similarity == "l2":
            sims = 1 / torch.cat([distances[:i], distances[i + 1 :]])
        else:
            sims = -(distances**2)
        result[b, i] = -sims.sum() / len(others)
    return result


def jigsaw(images, grid, permutation):
    (rows, columns), (height, width) = grid, images.shape[2:]
    tile_height, tile_width = height // rows, width // columns

    def window(tile):
        y = (height - rows * tile_height) // 2 + tile // columns * tile_height
        x = (width - columns * tile_width) // 2 + tile % columns * tile_width
        return slice(None), slice(y, y + tile_height), slice(x, x + tile_width)

    result = images.clone()
    for b, sources in enumerate(permutation.tolist()):
        for target, source in enumerate(sources):
            result[b][window(target)] = images[b][window(source)]
    return result


def norm_relu_max(x, norm):
    normalised = torch.nn.BatchNorm2d.forward(norm, x) if isinstance(norm, torch.nn.BatchNorm2d) else norm(x)
    return torch.nn.functional.max_pool2d(normalised.relu(), x.shape[2:]).flatten(1)


def assert_near(actual, expected, tolerance):
    """Equal to within `tolerance` of the largest expected value."""
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance * max(expected.abs().max().item(), 1e-3)
    )
