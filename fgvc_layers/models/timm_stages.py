"""The backbone adapter for timm's networks, which give their stages through `forward_intermediates`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fgvc_layers.layers.checks import check_count
from fgvc_layers.models.probe import first_tensor, parameters_behind, recording


class TimmStages:
    """Stages by timm's feature indices. `prune` removes the layers that no stage needs."""

    def __init__(self, net: Any, image: Tensor, stages: Any, count: int | None, prune: bool) -> None:
        with torch.enable_grad():
            maps = net.forward_intermediates(image, norm=True, intermediates_only=True)
        if not all(isinstance(x, Tensor) and x.ndim == 4 for x in maps):
            raise ValueError("its stages are not single (B, C, H, W) maps")
        used = [parameters_behind(x) for x in maps]
        self.stages = _choose(maps, used, count) if stages == "auto" else _check_indices(stages, len(maps))
        self.shapes = [maps[stage].shape[1:] for stage in self.stages]
        self.layout = getattr(net, "output_fmt", "NCHW")
        if prune:
            _prune(net, self.stages, frozenset().union(*(used[stage] for stage in self.stages)))

    def maps(self, net: Any, images: Tensor, wanted: list[int]) -> list[Tensor]:
        indices = [self.stages[i] for i in wanted]
        return net.forward_intermediates(
            images, indices=indices, norm=True, stop_early=True, intermediates_only=True
        )

    def pool_with_maps(self, net: Any, images: Tensor, wanted: list[int]) -> tuple[Tensor, list[Tensor]]:
        last, maps = net.forward_intermediates(images, indices=[self.stages[i] for i in wanted], norm=True)
        return net.forward_head(last, pre_logits=True), maps

    def pool(self, net: Any, images: Tensor) -> Tensor:
        return self.pool_with_maps(net, images, [-1])[0] if net.num_classes else net(images)

    def layers(self, net: Any, image: Tensor) -> list[nn.Module | None]:
        """The module that gives each stage, found by its shape, since timm's own list has gaps."""
        stages = list(self.stages)
        if getattr(net, "global_pool", None) == "token" and self.shapes[0][1:] == self.shapes[-1][1:]:
            # The last block's patches never reach the class token, so they explain nothing.
            stages[-1] = min(stages[-1], len(net.feature_info) - 2)
        return [_last_of_shape(net, image, *pair) for pair in zip(stages, self.shapes, strict=True)]


@torch.no_grad()
def _last_of_shape(net: Any, image: Tensor, stage: int, shape: torch.Size) -> nn.Module | None:
    def fits(_layer: nn.Module, _inputs: Any, output: Any) -> bool:
        found, (channels, height, width) = getattr(first_tensor(output), "shape", ())[1:], shape
        is_tokens = len(found) == 2 and found[0] >= height * width and found[1] == channels
        return is_tokens or found in (shape, (height, width, channels))

    with recording(net.modules(), fits) as calls:
        net.forward_intermediates(image, indices=[stage], stop_early=True, intermediates_only=True)
    return next((layer for layer in reversed(calls) if calls[layer] == [True]), None)


def _choose(maps: Sequence[Tensor], used: Sequence[frozenset[int]], count: int | None) -> list[int]:
    """Pick the last `count` stages as the papers mean them, or up to four for None.

    A stage ends where the resolution is about to change. A network of one resolution, such as a
    ViT, is cut into equal runs of blocks instead: its last three blocks are nearly the same map.
    """
    # A map that adds no parameter, like VGG's last max pool, is no stage. A frozen network shows none.
    learning = [i for i in range(len(maps)) if i == 0 or used[i] - used[i - 1] or not used[-1]]
    ends = sorted({maps[i].shape[2:]: i for i in learning}.values())
    if len(ends) >= (count or 3):
        return ends[-(count or 4) :]
    if count is not None and count > len(learning):
        raise ValueError(f"it has {len(learning)} stages, and {count} were asked for")
    runs = min(max(count or 4, 4), len(learning))
    return [learning[len(learning) * (run + 1) // runs - 1] for run in range(runs)][-(count or runs) :]


def _check_indices(stages: Any, count: int) -> list[int]:
    if not isinstance(stages, (list, tuple)) or not stages:
        raise ValueError(f"stages must be 'auto', or a list of feature indices or of names, got {stages!r}")
    absolute = [check_count("each of stages", stage, minimum=-count) % count for stage in stages]
    if max(stages) >= count or absolute != sorted(set(absolute)):
        raise ValueError(f"stages must be rising indices below {count}, got {stages!r}")
    return absolute


def _prune(net: Any, stages: list[int], used: frozenset[int]) -> None:
    net.prune_intermediate_layers(stages, prune_norm=False, prune_head=True)
    # timm's releases differ in what they leave behind, and a saved model must open under any.
    for name, child in net.named_children():
        ids = {id(parameter) for parameter in child.parameters()}
        if ids and not ids & used and not isinstance(child, nn.ModuleList):
            setattr(net, name, nn.Identity())
    for parameter in net.parameters():
        if id(parameter) not in used:
            parameter.requires_grad_(False)
