import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fgvc_layers import FocusCrop
from tests.references import assert_near, laid_out, layouts


@given(st.integers(0, 4), st.integers(0, 6), st.integers(4, 6), st.integers(4, 6), st.floats(1e-3, 1e3))
def test_an_evenly_raised_rectangle_gives_itself_at_any_scale_and_offset(top, left, height, width, scale):
    scores = torch.zeros(1, 10, 12)
    scores[:, top : top + height, left : left + width] = 1
    expected = torch.tensor([[left / 12, top / 10, (left + width) / 12, (top + height) / 10]])
    assert_near(FocusCrop(8).boxes(scale * (scores - 7)), expected, 1e-4)


def test_one_cell_gets_the_smallest_box_moved_inside_the_image():
    scores = torch.zeros(1, 16, 16)
    scores[0, 0, 15] = 1
    assert_near(FocusCrop(8).boxes(scores), torch.tensor([[0.7, 0, 1, 0.3]]), 1e-6)


@pytest.mark.parametrize("value", [0.1, torch.nan, torch.inf])
def test_scores_that_point_nowhere_keep_the_whole_image_and_touch_no_other(value):
    scores = torch.randn(2, 7, 7)
    other = FocusCrop(8).boxes(scores[1:])
    scores[0] = value
    assert_near(FocusCrop(8).boxes(scores), torch.cat([torch.tensor([[0.0, 0, 1, 1]]), other]), 1e-6)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 24), layouts)
def test_equals_grid_sample_with_its_gradient(height, width, size, layout):
    images, scores = (
        laid_out(torch.randn(3, 2, height, width).double(), layout),
        torch.randn(3, 5, 6).double() ** 3,
    )
    left, top, right, bottom = FocusCrop(size).boxes(scores).T
    rows = [right - left, 0 * left, left + right - 1, 0 * left, bottom - top, top + bottom - 1]
    grid = F.affine_grid(torch.stack(rows, dim=1).view(3, 2, 3), (3, 2, size, size + 1), align_corners=False)
    expected = F.grid_sample(images.requires_grad_(), grid, padding_mode="border", align_corners=False)
    actual, grad = FocusCrop((size, size + 1))(images, scores), torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, images, grad) for y in (actual, expected)))


@pytest.mark.parametrize(
    ("images", "scores", "error", "message"),
    [
        (torch.ones(2, 3, 8, 8), torch.ones(2, 16), ValueError, r"\(B, h, w\), got \(2, 16\)"),
        (torch.ones(2, 3, 8, 8), torch.ones(1, 4, 4), ValueError, "each of 2 images, got 1"),
        (torch.ones(2, 3, 8, 8).byte(), torch.ones(2, 4, 4), TypeError, "floating point"),
    ],
)
def test_bad_input(images, scores, error, message):
    with pytest.raises(error, match=message):
        FocusCrop(4)(images, scores)
