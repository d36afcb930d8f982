"""Build every factory on one model of each timm family, and print which work.

python -m benchmarks.backbones [--write]

It runs on the meta device, so it checks shapes, gradients' reach and the layers that `explain` hooks.
It downloads nothing.
"""

import re
import sys

import timm
import torch
import typer

from benchmarks.pages import Write, show_page, table
from fgvc_layers import focus, plain, pmg, transifc
from fgvc_layers.models.probe import parameters_behind, recording

_SMALL_FIRST = ("atto", "femto", "pico", "nano", "xxs", "tiny", "xs", "small", "b0", "18", "base")


def representative(family):
    """A small pretrained model of the family, which is quick to build."""
    names = timm.list_models(module=family, pretrained=True) or timm.list_models(module=family)
    return min(names, key=lambda name: [word not in name.split(".")[0] for word in _SMALL_FIRST])


def try_out(name):
    cfg = timm.get_pretrained_cfg(name)
    # Real arithmetic at a large native size would take minutes.
    size = cfg.input_size[1:] if torch.get_default_device().type == "meta" else (96, 96)
    for factory, zoom in ((plain, 1), (pmg, 1), (focus, 2), (transifc, 1)):
        model = factory(name, 2, pretrained_backbone=False, img_size=[zoom * side for side in size])
        layers = model.stage_layers()
        with recording(layers) as outputs:
            used = parameters_behind(model(torch.zeros(2, *model.input_size)))
        assert all(id(p) in used for p in model.parameters() if p.requires_grad), (name, factory.__name__)
        maps = [
            model.as_map(outputs[layer][-1], stage) for stage, layer in enumerate(layers) if layer in outputs
        ]
        assert {x.ndim for x in maps} == {4}, (name, factory.__name__)
    stages = zip(model.backbone.channels, model.backbone.sizes, strict=True)
    return f"{size[0]} px: " + ", ".join(f"{channels} x {height}²" for channels, (height, _) in stages)


def describe(name):
    # Some networks read values while they are built or run, which the meta device does not have.
    for device in ("meta", "cpu"):
        try:
            with torch.device(device):
                return try_out(name)
        except (ValueError, RuntimeError, TypeError) as error:
            if device == "meta" and re.search("meta|device", str(error), re.I):
                continue
            if not str(error).startswith("backbone"):
                raise
            return "refused: " + str(error).split(": ", 1)[1].splitlines()[0]


def main(write: Write = False):
    rows = []
    for family in timm.list_modules():
        if family != "registry":  # that one is ours
            name = representative(family)
            rows.append([family, f"`{name}`", describe(name)])
            print(*rows[-1], file=sys.stderr)
    working = sum(not row[2].startswith("refused") for row in rows)
    summary = f"With timm {timm.__version__}, {working} of {len(rows)} families work."
    header = ["family", "tried with", "TransIFC's stages (channels x side²)"]
    show_page("backbones.md", "# Backbones", summary, table(header, rows), write=write)


if __name__ == "__main__":
    typer.run(main)
