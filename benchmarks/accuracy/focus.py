"""Where FFA looks: its random control, and the share of its tokens that fall on the bird."""

import torch
from PIL import Image

from fgvc_layers import FFA
from fgvc_layers.functional import Selection
from fgvc_layers.functional.layout import as_tokens
from fgvc_layers.workflow.layouts import IndexFile


class RandomFFA(FFA):
    def select(self, x):
        tokens = as_tokens(x, self.input_fmt)
        scores = torch.rand(tokens.shape[:2], device=x.device)
        indices = scores.topk(self.k).indices
        return Selection(tokens.take_along_dim(indices[:, :, None], 1), indices, scores)


class BoxShare:
    """Watches the last stage's FFA while `photos` pass in order. Needs CUB's `bounding_boxes.txt`."""

    def __init__(self, model, photos, data):
        self._photos, self._data, self._kept = photos, data, []
        self._grid = model.backbone.sizes[-1]
        if getattr(model, "ffa", None) is not None and (data / "bounding_boxes.txt").exists():
            model.ffa.register_forward_pre_hook(
                lambda ffa, x: self._kept.append(ffa.select(*x).indices.cpu())
            )

    def shares(self):
        if not self._kept:
            return {}
        names, boxes = IndexFile(self._data / "images.txt"), IndexFile(self._data / "bounding_boxes.txt")
        box_of = {self._data / "images" / name: boxes[number] for number, name in names.items()}
        inside = torch.stack(
            [self._inside(path, *map(float, box_of[path].split())) for path in self._photos.paths]
        )
        return {
            "in_box": 100 * inside.gather(1, torch.cat(self._kept)).float().mean().item(),
            "in_box_by_chance": 100 * inside.float().mean().item(),
        }

    def _inside(self, path, left, top, width, height):
        """Whether each token's centre, taken back through the crop and the resize, lies in the box."""
        with Image.open(path) as photo:
            crop_left, crop_top, crop_right, crop_bottom = self._photos.crop_box(photo)
        rows, columns = self._grid
        y = crop_top + (torch.arange(rows) + 0.5) / rows * (crop_bottom - crop_top)
        x = crop_left + (torch.arange(columns) + 0.5) / columns * (crop_right - crop_left)
        return (((top <= y) & (y <= top + height))[:, None] & ((left <= x) & (x <= left + width))).flatten()
