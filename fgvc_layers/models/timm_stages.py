"""The backbone adapter for timm: building a network by name, and reading its `forward_intermediates`."""

import json
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import load_model_config_from_hf, parse_model_name
from torch import Tensor, nn

from fgvc_layers.layers.checks import check_count, check_fraction
from fgvc_layers.models.probe import first_tensor, parameters_behind, recording

# These say where weights came from. A saved model holds the weights, and must need no other file.
_WEIGHT_SOURCE_ARGS = ("checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir")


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
        return self.pool_with_maps(net, images, [-1])[0] if getattr(net, "num_classes", 1) else net(images)

    def layers(self, net: Any, image: Tensor) -> list[nn.Module | None]:
        """The module that gives each stage, found by its shape, since timm's `feature_info` omits some."""
        stages = list(self.stages)
        if getattr(net, "global_pool", None) == "token" and self.shapes[0][1:] == self.shapes[-1][1:]:
            # The last block's patches never reach the class token, so they explain nothing.
            stages[-1] = min(stages[-1], len(net.feature_info) - 2)
        layers = [_last_of_shape(net, image, *pair) for pair in zip(stages, self.shapes, strict=True)]
        if layers[-1] is None:  # SAM's final norm is a neck of another width, after the last block only
            layers[-1] = _last_of_shape(net, image, stages[-1], self.shapes[-1], norm=True)
        return layers


@torch.no_grad()
def _last_of_shape(net: Any, image: Tensor, stage: int, shape: Any, norm: bool = False) -> nn.Module | None:
    def fits(_layer: nn.Module, _inputs: Any, output: Any) -> bool:
        found, (channels, height, width) = tuple(getattr(first_tensor(output), "shape", []))[1:], shape
        is_tokens = len(found) == 2 and found[0] >= height * width and found[1] == channels
        return is_tokens or found in (shape, (height, width, channels))

    with recording(net.modules(), fits) as calls:
        net.forward_intermediates(image, indices=[stage], norm=norm, stop_early=True, intermediates_only=True)
    return next((layer for layer in reversed(calls) if calls[layer] == [True]), None)


def _choose(maps: Sequence[Tensor], used: Sequence[frozenset[int]], count: int | None) -> list[int]:
    """Pick the last `count` stages as the papers mean them, or up to four for None.

    A stage ends where the resolution is about to change. A network of one resolution, such as a
    ViT, is cut into equal runs of blocks instead: its last three blocks are nearly the same map.
    """
    # A map that adds no parameter, like VGG's last max pool, is no stage, unless all are frozen.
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
    """Remove or freeze every parameter whose id is not in `used`."""
    net.prune_intermediate_layers(stages, prune_norm=False, prune_head=True)
    # timm's releases differ in what they leave behind, and a saved model must open under any.
    for name, child in net.named_children():
        ids = {id(parameter) for parameter in child.parameters()}
        if ids and not ids & used and not isinstance(child, nn.ModuleList):
            setattr(net, name, nn.Identity())
    for parameter in net.parameters():
        if id(parameter) not in used:
            parameter.requires_grad_(False)


def create_network(
    name: str, pretrained: bool, size: Sequence[int], drop_path_rate: Any, args: dict, cache_dir: Any
) -> tuple[Any, dict[str, Any]]:
    """The network without its classifier, and the factory arguments that build it again offline."""
    offline_name, cfg, source_args = _look_up(name, cache_dir)
    args = {**source_args, **args}
    options = {"pretrained": pretrained, "num_classes": 0, "in_chans": size[0], "cache_dir": cache_dir}
    options |= ({"img_size": size[1:]} if cfg.get("fixed_input_size") else {}) | args
    rate = 0.1 if drop_path_rate == "auto" else check_fraction("drop_path_rate", drop_path_rate)
    try:
        net = timm.create_model(name, drop_path_rate=rate, **options)
    except OSError as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        fix = "check the connection, or choose another with --backbone, such as local-dir:FOLDER"
        raise OSError(f"cannot get the weights of the backbone {name!r} ({cause}); {fix}") from error
    except (TypeError, AssertionError) as error:
        if "drop_path_rate" not in str(error):
            raise
        if drop_path_rate not in ("auto", 0):
            raise ValueError(f"it has no drop path, got drop_path_rate={rate}; use 0") from error
        net, rate = timm.create_model(name, **options), 0.0
    kept = {key: value for key, value in args.items() if key not in _WEIGHT_SOURCE_ARGS}
    return net, {"backbone": offline_name, "drop_path_rate": rate, "backbone_args": kept}


def _look_up(name: str, cache_dir: Any) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The network's name in timm's registry, its pretrained config, and the arguments that built it."""
    if name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        source, location = parse_model_name(name)
        if source == "hf-hub":
            cfg, architecture, args = load_model_config_from_hf(location, cache_dir)
        else:
            config = json.loads(Path(location, "config.json").read_bytes())
            cfg, architecture = config.get("pretrained_cfg", config), config["architecture"]
            args = config.get("model_args") or {}
        set_by_us = ("num_classes", "in_chans", "img_size", "drop_path_rate")
        return architecture, cfg, {key: value for key, value in args.items() if key not in set_by_us}
    if not timm.is_model(name):
        similar = get_close_matches(name.split(".")[0], timm.list_models()) or "timm.list_models()"
        raise ValueError(f"there is no such backbone in timm; try one of {similar}")
    try:
        registered = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = timm.list_pretrained(name.split(".")[0] + ".*")
        raise ValueError(f"it has an unknown tag; use one of {tags}") from error
    cfg = registered.to_dict() if registered else {}
    # Name the tag: a later timm may pick another default, with other layers.
    return f"{name}.{cfg['tag']}" if cfg.get("tag") and "." not in name else name, cfg, {}
