"""Drawing: training curves, and maps laid over photos.

matplotlib is imported where it is used, since it would add a tenth to the time of predicting one photo.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgvc_layers.models.saving import replacing
from fgvc_layers.workflow.data.images import open_photo
from fgvc_layers.workflow.outputs import printable, writing

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".pdf", ".svg")
_PANEL_INCHES, _PANEL_PIXELS = 2.2, 512
# matplotlib's own font has no Chinese, Japanese or Korean.
_WIDER_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic")


def draw_curves(metrics: Sequence[Mapping[str, Any]], kept_epoch: int, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 3), layout="constrained")
    curves = {"train_loss": "training loss", "val_top1": "held-out top-1 (%)"}
    for axes, (key, title) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        axes.plot([row["epoch"] for row in metrics], [row[key] for row in metrics], marker=".")
        axes.axvline(kept_epoch, color="grey", linestyle=":")
        axes.set(title=title, xlabel=f"epoch (the saved model is of epoch {kept_epoch})")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=100)


def draw_explanations(rows: Sequence[Any], cam_name: str, path: Path, overwrite: bool) -> None:
    from matplotlib.figure import Figure
    from matplotlib.font_manager import fontManager

    columns = 1 + len(rows[0].overlays) + len(rows[0].cams)
    figure = Figure((_PANEL_INCHES * columns, (_PANEL_INCHES + 0.2) * len(rows)), layout="constrained")
    fonts = ["DejaVu Sans", *sorted(set(_WIDER_FONTS).intersection(fontManager.get_font_names()))]
    for row, panels in zip(rows, figure.subplots(len(rows), columns, squeeze=False), strict=True):
        photo = open_photo(row.path)
        width, height = photo.size
        photo = photo.resize((min(width, _PANEL_PIXELS), min(height, _PANEL_PIXELS)))
        cams = [(f"{cam_name}, stage {stage}", cam) for stage, cam in row.cams.items()]
        shown = [(f"{row.label} ({row.probability:.0%})", None), *row.overlays.items(), *cams]
        for axes, (title, overlay) in zip(panels, shown, strict=True):
            axes.imshow(np.asarray(photo), extent=(0, width, height, 0))
            _lay_over(axes, overlay, row.box)
            axes.set(xlim=(0, width), ylim=(height, 0), aspect="auto")
            axes.set_box_aspect(min(max(height / width, 1 / 4), 4))  # a thin strip is stretched
            axes.set_axis_off()
            # parse_math: a class name may hold dollar signs.
            axes.set_title(printable(title), fontsize=9, fontfamily=fonts, parse_math=False, usetex=False)
    with writing(path, overwrite) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=100)


def _lay_over(axes: Any, overlay: Tensor | None, box: tuple[float, float, float, float]) -> None:
    from matplotlib.patches import Rectangle

    left, top, right, bottom = box
    extent = (left, right, bottom, top)
    if overlay is None:
        axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color="white", ls=":"))
    elif overlay.ndim == 1:
        corner, far = overlay.view(2, 2).numpy() * (right - left, bottom - top) + (left, top)
        axes.add_patch(Rectangle(corner, *(far - corner), fill=False, color="yellow", linewidth=2))
    elif overlay.dtype == torch.bool:
        shade = ~overlay.numpy()[..., None] * np.array([0, 0, 0, 0.7])  # translucent black
        axes.imshow(shade, extent=extent, interpolation="nearest")
    else:
        axes.imshow(overlay.numpy(), extent=extent, cmap="inferno", alpha=0.6, interpolation="bilinear")
