"""A second look at where the subject is."""

from collections.abc import Sequence

from torch import Tensor, fx, nn

from fgvc_layers.functional.checks import check_pair
from fgvc_layers.functional.cropping import crop_and_resize, focus_boxes

fx.wrap("crop_and_resize")
fx.wrap("focus_boxes")


class FocusCrop(nn.Module):
    """Cut each image's best-scored region out, and resample it to `size`: (B, C, size, size).

    Called with images (B, C, H, W) and a score map (B, h, w) that covers them, such as FFA's. The
    scores' offset and scale do not matter. The images carry the gradient, and the scores none.

    >>> import torch
    >>> scores = torch.zeros(1, 4, 4)
    >>> scores[:, :2, 2:] = 1
    >>> FocusCrop(32).boxes(scores)
    tensor([[0.5000, 0.0000, 1.0000, 0.5000]])
    """

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__()
        self.size = check_pair("size", size)

    def boxes(self, scores: Tensor) -> Tensor:
        """The regions (B, 4): left, top, right and bottom, in 0 to 1. No side is under 0.3."""
        return focus_boxes(scores)

    def forward(self, images: Tensor, scores: Tensor) -> Tensor:
        return crop_and_resize(images, self.boxes(scores), self.size)

    def extra_repr(self) -> str:
        return f"size={self.size}"
