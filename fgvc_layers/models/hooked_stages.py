"""The backbone adapter for any module, whose stages are the outputs of named submodules."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from fgvc_layers.layers.dispatch import is_exporting
from fgvc_layers.models.probe import first_tensor, recording


class _Finished(Exception):
    """Stops a forward pass after the last stage that is needed."""


class HookedStages:
    """Stages by their submodules' names. The pooled feature is the last one's class token, or its average."""

    def __init__(self, net: nn.Module, image: Tensor, stages: Any) -> None:
        known = [name for name, _ in net.named_modules() if name]
        if not isinstance(stages, (list, tuple)) or not stages or not all(name in known for name in stages):
            depth = 1 if len(list(net.children())) > 4 else 2
            fix = f"choose among {[n for n in known if n.count('.') < depth][:24]}, or any of named_modules()"
            raise ValueError(f"stages must list the submodules that give the stages, got {stages!r}; {fix}")
        self.stages = list(stages)
        outputs = _outputs(net, self.stages, image)
        self.layout = _layout_of(outputs, image.shape[2:])
        self.shapes = [self._as_map(output, image).shape[1:] for output in outputs]

    def maps(self, net: nn.Module, images: Tensor, wanted: list[int]) -> list[Tensor]:
        return [self._as_map(x, images) for x in _outputs(net, [self.stages[i] for i in wanted], images)]

    def pool_with_maps(self, net: Any, images: Tensor, wanted: list[int]) -> tuple[Tensor, list[Tensor]]:
        outputs = _outputs(net, self.stages, images)
        maps = [self._as_map(output, images) for output in outputs]
        has_class_token = outputs[-1].ndim == 3 and outputs[-1].shape[1] > maps[-1].shape[2:].numel()
        return outputs[-1][:, 0] if has_class_token else maps[-1].mean((2, 3)), [maps[i] for i in wanted]

    def pool(self, net: nn.Module, images: Tensor) -> Tensor:
        return self.pool_with_maps(net, images, [])[0]

    def layers(self, net: nn.Module, image: Tensor) -> list[nn.Module | None]:
        return [net.get_submodule(name) for name in self.stages]

    def _as_map(self, output: Tensor, images: Tensor) -> Tensor:
        grid = _patch_grid(output.shape[1], images.shape[2:]) if output.ndim == 3 else ()
        return output_as_map(output, self.layout, grid)


@torch.compiler.disable  # a compiled graph would not notice hooks that come and go
def _outputs(net: nn.Module, names: list[str], images: Tensor) -> list[Tensor]:
    """Run `net` as far as the last of the named submodules, and return their outputs."""
    layers, outputs = [net.get_submodule(name) for name in names], list[Tensor]()

    def keep(layer: nn.Module, _: Any, output: Any) -> None:
        if len(outputs) == len(layers) or layer is not layers[len(outputs)]:
            raise ValueError("stages must each run once, and be listed in the order in which they run")
        outputs.append(first_tensor(output))
        if layer is layers[-1] and not is_exporting():  # exporters cannot trace an exception
            raise _Finished
        outputs[-1] = outputs[-1].clone()  # the next layer may work in place

    with recording(layers, keep), suppress(_Finished):
        net(images)
    if len(outputs) < len(layers):
        raise ValueError("stages must name submodules that are called, unlike a ModuleList; name its entries")
    return outputs


def _layout_of(outputs: Sequence[Tensor], image_size: Sequence[int]) -> str:
    """The layout, "NCHW" or "NHWC", that gives every map the image's proportions."""
    if flat := [tuple(x.shape) for x in outputs if x.ndim not in (3, 4)]:
        raise ValueError(f"stages must give maps or tokens (B, N, C), got the shape {flat[0]}")
    maps, (height, width) = [x for x in outputs if x.ndim == 4], image_size

    def fits(rows: int, columns: int, *_: int) -> bool:
        return abs(rows * width - columns * height) <= height + width  # give or take a rounding

    layouts = [fmt for fmt in ("NCHW", "NHWC") if all(fits(*x.shape[fmt.index("H") :]) for x in maps)]
    if maps and len(layouts) > 1:
        raise ValueError(f"a stage of {tuple(maps[0].shape)} could be NCHW or NHWC; add another stage")
    return layouts[0] if layouts else "NCHW"


def _patch_grid(tokens: int, image_size: Sequence[int]) -> tuple[int, int]:
    """The finest grid of square patches that this many tokens can fill. The rest are prefix tokens."""
    height, width = image_size
    grids = ((height // patch, width // patch) for patch in range(1, min(image_size) + 1))
    return next((grid for grid in grids if grid[0] * grid[1] <= tokens), (1, tokens))


def output_as_map(output: Tensor, layout: str, grid: Sequence[int]) -> Tensor:
    if output.ndim == 3:
        return rearrange(output[:, -grid[0] * grid[1] :], "b (h w) c -> b c h w", h=grid[0])
    return rearrange(output, "b h w c -> b c h w") if layout == "NHWC" else output
