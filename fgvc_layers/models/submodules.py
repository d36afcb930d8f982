"""Reading the outputs of a network's submodules as stages, and leaving the network as it was."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from fgvc_layers.functional.dispatch import is_exporting


class _Finished(Exception):
    """Stops a network once it has given all that was wanted."""


def find_submodules(net: nn.Module, names: object) -> list[nn.Module]:
    known = dict(net.named_modules())
    if not isinstance(names, (list, tuple)) or not names or not all(name in known for name in names):
        examples = [name for name in known if name and name.count(".") < 2]
        shallow = [name for name in examples if "." not in name]
        raise ValueError(
            f"stages must list the submodules whose outputs are the stages, got {names!r}; "
            f"choose among {(shallow if len(shallow) > 4 else examples)[:24]}, or any of named_modules()"
        )
    return [known[name] for name in names]


@torch.compiler.disable  # a compiled graph would not notice hooks that come and go
def outputs_of(net: nn.Module, layers: list[nn.Module], images: Tensor) -> list[Tensor]:
    """Run `net` as far as the last of `layers`, and return their outputs."""
    outputs: dict[nn.Module, Tensor] = {}
    thread = threading.get_ident()

    def keep(layer: nn.Module, _: Any, output: Any) -> None:
        if layer not in layers or threading.get_ident() != thread:  # another thread's call, or replica's
            return
        if [layer] != layers[len(outputs) :][:1]:
            raise ValueError("stages must each run once, and be listed in the order in which they run")
        if layer is layers[-1] and not is_exporting():  # exporters lose their place after an exception
            outputs[layer] = first_tensor(output)
            raise _Finished
        outputs[layer] = first_tensor(output).clone()  # the next layer may work in place

    with ExitStack() as hooks, suppress(_Finished):
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(keep))
        net(images)
    if len(outputs) < len(layers):
        raise ValueError("stages must name submodules that are called, unlike a ModuleList; name its entries")
    return list(outputs.values())


def first_tensor(output: Any) -> Tensor:
    """Blocks often return a tuple or a record, whose first entry is the hidden state."""
    while isinstance(output, (Mapping, tuple, list)) and output:
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    return output


def layout_of(outputs: Sequence[Tensor], image_size: Sequence[int]) -> str:
    """The layout, "NCHW" or "NHWC", that gives every map the image's proportions."""
    if flat := [tuple(x.shape) for x in outputs if x.ndim not in (3, 4)]:
        raise ValueError(f"stages must give maps or tokens (B, N, C), got the shape {flat[0]}")
    maps, (height, width) = [x for x in outputs if x.ndim == 4], image_size

    def fits(rows: int, columns: int) -> bool:
        return abs(rows * width - columns * height) <= height + width  # give or take a rounding

    layouts = [
        fmt for fmt, axis in (("NCHW", 2), ("NHWC", 1)) if all(fits(*x.shape[axis:][:2]) for x in maps)
    ]
    if maps and len(layouts) > 1:
        raise ValueError(f"a stage of {tuple(maps[0].shape)} could be NCHW or NHWC; add another stage")
    return layouts[0] if layouts else "NCHW"


def patch_grid(tokens: int, image_size: Sequence[int]) -> tuple[int, int]:
    """The finest grid of square patches that this many tokens can fill. The rest are prefix tokens."""
    height, width = image_size
    grids = ((height // patch, width // patch) for patch in range(1, min(image_size) + 1))
    return next((grid for grid in grids if grid[0] * grid[1] <= tokens), (1, tokens))


def output_as_map(output: Tensor, layout: str, grid: Sequence[int]) -> Tensor:
    if output.ndim == 3:
        return rearrange(output[:, -grid[0] * grid[1] :], "b (h w) c -> b c h w", h=grid[0])
    return rearrange(output, "b h w c -> b c h w") if layout == "NHWC" else output
