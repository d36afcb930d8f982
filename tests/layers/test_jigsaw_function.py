import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fgvc_layers.functional import jigsaw
from tests import references
from tests.references import FLOATS, laid_out, layouts

DTYPES = [*FLOATS, torch.uint8, torch.int64, torch.bool, torch.complex64, torch.complex128]
grids = st.tuples(st.integers(1, 5), st.integers(1, 5))


def permutations(batch, grid):
    return torch.rand(batch, grid[0] * grid[1]).argsort()


@settings(max_examples=80)
@given(st.integers(1, 4), st.integers(5, 33), st.integers(5, 50), grids, st.sampled_from(DTYPES), layouts)
def test_follows_the_definition(device, channels, height, width, grid, dtype, layout):
    values = torch.randint(2 if dtype == torch.bool else 256, (2, channels, height, width))
    images, permutation = laid_out(values.to(device, dtype), layout), permutations(2, grid)
    shuffled = jigsaw(images, grid, permutation)
    assert torch.equal(shuffled, references.jigsaw(images, grid, permutation))
    assert shuffled.is_contiguous(
        memory_format=torch.channels_last if layout == "permuted" else torch.contiguous_format
    )


@pytest.mark.parametrize("layout", ["dense", "permuted"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_rows_that_split_into_wide_words(device, dtype, layout):
    images = laid_out(torch.randint(256, (2, 3, 40, 448)).to(device, dtype), layout)
    permutation = permutations(2, (8, 8))
    assert torch.equal(jigsaw(images, 8, permutation), references.jigsaw(images, (8, 8), permutation))


@given(grids, layouts)
def test_gradient(device, grid, layout):
    images = laid_out(torch.randn(2, 3, 11, 15, device=device), layout).requires_grad_()
    permutation, grad = permutations(2, grid), torch.randn_like(images)
    results = (jigsaw(images, grid, permutation).mul_(2), references.jigsaw(images, grid, permutation) * 2)
    assert torch.equal(*(torch.autograd.grad(result, images, grad)[0] for result in results))


def test_one_image_and_narrow_integers(device):
    image, permutation = torch.randn(3, 8, 8, device=device), torch.tensor([2, 0, 3, 1], dtype=torch.uint8)
    assert torch.equal(
        jigsaw(image, 2, permutation), references.jigsaw(image[None], (2, 2), permutation[None])[0]
    )


@pytest.mark.parametrize(
    ("grid", "permutation", "error", "message"),
    [
        (9, torch.arange(81)[None], ValueError, "8 x 8 pixels, got 9 x 9"),
        (2, torch.arange(3)[None], ValueError, r"shape \(1, 4\).*got \(1, 3\)"),
        (2, torch.arange(4), ValueError, r"shape \(1, 4\)"),
        (2, torch.arange(4.0)[None], TypeError, "integers"),
        (2, torch.tensor([[0, 1, 2, 4]]), ValueError, r"0 to 3 once each, got \[0, 1, 2, 4\]"),
        (2, torch.tensor([[0, 1, 1, 2]]), ValueError, "once each"),
        ((1, 2, 3), torch.arange(6)[None], ValueError, "rows, columns"),
    ],
)
def test_bad_input(grid, permutation, error, message):
    with pytest.raises(error, match=message):
        jigsaw(torch.ones(1, 3, 8, 8), grid, permutation)


def test_a_border_also_under_vmap_of_the_permutation():
    images, permutations = torch.randn(3, 3, 299, 301), torch.rand(2, 3, 12).argsort()
    expected = torch.stack([references.jigsaw(images, (3, 4), permutation) for permutation in permutations])
    assert torch.equal(jigsaw(images, (3, 4), permutations[0]), expected[0])
    assert torch.equal(torch.func.vmap(lambda order: jigsaw(images, (3, 4), order))(permutations), expected)


def test_a_second_derivative(device):
    images, permutation = torch.randn(2, 3, 7, 9, device=device, requires_grad=True), permutations(2, (2, 3))

    def second(function):
        cubes = function(images, (2, 3), permutation).pow(3).cumsum(3).sum()
        (first,) = torch.autograd.grad(cubes, images, create_graph=True)
        return torch.autograd.grad(first.square().sum(), images)[0]

    torch.testing.assert_close(second(jigsaw), second(references.jigsaw))
