"""The one adapter between timm's networks and our heads."""

from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any

import timm
import torch
from timm.layers import use_fused_attn
from timm.models import load_model_config_from_hf, parse_model_name
from timm.models._hub import load_model_config_from_path
from timm.models.swin_transformer import WindowAttention
from torch import Tensor, nn

from fgvc_layers.functional.checks import check_count, check_fraction, check_pair, check_tensor
from fgvc_layers.functional.dispatch import is_exporting
from fgvc_layers.models.probe import choose_stages, find_taps

_DEFAULT_DROP_PATH = 0.1


class Backbone(nn.Module):
    """A timm network as a source of stage maps (B, C, H, W), shallow to deep.

    Attributes:
        net: The timm network.
        taps: One `nn.Identity` for each stage, through which its map passes: the layers to hook.
        channels: Each stage's channel count.
        sizes: Each stage's (H, W) at `img_size`.
        args: The factory arguments that rebuild this backbone without a download.
        data_config: The preprocessing that its pretrained weights expect.
    """

    @torch.inference_mode(False)  # the probe reads an autograd graph
    def __init__(
        self,
        name: str,
        *,
        pretrained: bool,
        img_size: int | Sequence[int],
        in_chans: int,
        stages: str | Sequence[int],
        drop_path_rate: float | str,
        net_args: dict[str, Any] | None,
        num_stages: int | None = None,
        prune: bool = True,
    ) -> None:
        super().__init__()
        self.input_size = (check_count("in_chans", in_chans), *check_pair("img_size", img_size))
        offline_name, source_cfg, source_args = look_up_backbone(name)
        net_args = {**source_args, **(net_args or {})}
        self.fixed_input_size = bool(source_cfg.get("fixed_input_size"))
        size_args = {"img_size": self.input_size[1:]} if self.fixed_input_size else {}
        self.data_config = _data_config(source_cfg, self.input_size)
        try:
            self.net, drop_path_rate = _create(
                name, drop_path_rate, pretrained=pretrained, in_chans=in_chans, **size_args, **net_args
            )
            if not hasattr(self.net, "forward_intermediates"):
                raise ValueError(
                    f"timm {timm.__version__} gives no access to its stages; a later release may"
                )
            _fuse_window_attention(self.net)
            taps = find_taps(self.net, self.input_size)
            self.stages = choose_stages(taps, num_stages) if stages == "auto" else _given(stages, len(taps))
            if prune:
                self._prune(frozenset().union(*(taps[stage].parameters for stage in self.stages)))
        except (AssertionError, IndexError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"backbone {name!r} cannot be used at {self.input_size[1]} x {self.input_size[2]} px: "
                f"{str(error) or type(error).__name__}"
            ) from error
        if net_args.get("dynamic_img_size") or net_args.get("strict_img_size") is False:
            self.fixed_input_size = False
        self.channels = [taps[stage].channels for stage in self.stages]
        self.sizes = [(taps[stage].height, taps[stage].width) for stage in self.stages]
        self.taps = nn.ModuleList(nn.Identity() for _ in self.stages)
        self.args = {
            "backbone": offline_name,
            "img_size": list(self.input_size[1:]),
            "in_chans": in_chans,
            "stages": self.stages,
            "drop_path_rate": drop_path_rate,
            "backbone_args": net_args,
        }

    def _prune(self, used: frozenset[int]) -> None:
        """Drop what no stage needs: DDP and optimisers expect every parameter to get a gradient."""
        self.net.prune_intermediate_layers(self.stages, prune_norm=False, prune_head=True)
        # timm's releases differ in what they leave behind, and a saved model must open under any.
        for name, child in self.net.named_children():
            own = {id(parameter) for parameter in child.parameters()}
            if own and not own & used and not isinstance(child, nn.ModuleList):
                setattr(self.net, name, nn.Identity())
        for parameter in self.net.parameters():
            if id(parameter) not in used:
                parameter.requires_grad_(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Backbone":
        """Every move to another device comes through here."""
        super()._apply(fn, recurse)
        _fuse_window_attention(self.net)
        return self

    def check_images(self, images: Tensor) -> None:
        check_tensor("images", images, "(B, C, H, W)")
        channels, height, width = self.input_size
        if images.shape[1] != channels:
            raise ValueError(
                f"images must be (B, {channels}, H, W), got {tuple(images.shape)}; "
                "put channels second, or build the model with another in_chans"
            )
        if self.fixed_input_size and images.shape[2:] != (height, width):
            raise ValueError(
                f"this model takes {height} x {width} px images only, got {tuple(images.shape)}; "
                "resize them, or build the model with another img_size"
            )

    def forward(self, images: Tensor, stage: int | None = None) -> list[Tensor]:
        """Every stage's map, or that of `stage` alone without running the layers after it."""
        self.check_images(images)
        wanted = range(len(self.stages)) if stage is None else [stage]
        maps = self.net.forward_intermediates(
            images,
            indices=[self.stages[i] for i in wanted],
            norm=True,
            stop_early=True,
            intermediates_only=True,
        )
        return [self.taps[i](stage_map) for i, stage_map in zip(wanted, maps, strict=True)]


def look_up_backbone(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The registry name that builds the same network offline, its pretrained config, and its arguments."""
    if not isinstance(name, str):
        raise TypeError(f"backbone must be a timm model name, got {type(name).__name__}")
    source, location = parse_model_name(name)
    if source is not None:
        read = load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
        cfg, architecture, args = read(location)
        ours = ("num_classes", "in_chans", "img_size", "drop_path_rate")
        return architecture, cfg, {key: value for key, value in args.items() if key not in ours}
    if not timm.is_model(name):
        raise ValueError(f"backbone must be a timm model name, got {name!r}; see timm.list_models()")
    try:
        registered = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = timm.list_pretrained(name.split(".")[0] + ".*")
        raise ValueError(f"backbone {name!r} has an unknown tag; use one of {tags}") from error
    if registered is None:
        return name, {}, {}
    # Name the tag: a later timm may pick another default, with other layers.
    tagged = f"{name}.{registered.tag}" if registered.tag and "." not in name else name
    return tagged, registered.to_dict(), {}


def _create(name: str, drop_path_rate: float | str, **args: Any) -> tuple[Any, float]:
    """Build the network without a classifier, and say which drop-path rate it got."""
    rate = (
        _DEFAULT_DROP_PATH if drop_path_rate == "auto" else check_fraction("drop_path_rate", drop_path_rate)
    )
    try:
        return timm.create_model(name, num_classes=0, drop_path_rate=rate, **args), rate
    except (TypeError, AssertionError) as error:
        if "drop_path_rate" not in str(error):
            raise
        if drop_path_rate not in ("auto", 0):
            raise ValueError(f"it has no drop path, got drop_path_rate={rate}; use 0") from error
        return timm.create_model(name, num_classes=0, **args), 0.0


def _fuse_window_attention(net: nn.Module) -> None:
    """Have Swin follow timm's setting for fused attention, as ViTs do, except on a CPU, which it slows."""
    for module in net.modules():
        if isinstance(module, WindowAttention) and use_fused_attn():
            on_cpu = module.relative_position_bias_table.is_cpu
            module.fused_attn = False if on_cpu else _UnlessExporting()  # type: ignore[misc, assignment]


class _UnlessExporting:
    """True, but for exporters: ONNX's fails on fused attention with a learned bias."""

    def __bool__(self) -> bool:
        return not is_exporting()


def _given(stages: str | Sequence[int], count: int) -> list[int]:
    if not isinstance(stages, (list, tuple)) or not stages:
        raise ValueError(f"stages must be 'auto' or a list of timm feature indices, got {stages!r}")
    absolute = [check_count("each of stages", stage, minimum=-count) % count for stage in stages]
    if max(stages) >= count or absolute != sorted(set(absolute)):
        raise ValueError(f"stages must be rising indices below {count}, got {stages!r}")
    return absolute


def _data_config(source_cfg: dict[str, Any], input_size: tuple[int, int, int]) -> dict[str, Any]:
    source = {**timm.models.PretrainedCfg().to_dict(), **source_cfg}
    config = {key: source[key] for key in ("interpolation", "crop_pct", "crop_mode")}
    channels = input_size[0]
    for key in ("mean", "std"):
        # To match how timm adapts the first convolution: merged for one channel, repeated for more.
        values = source[key]
        config[key] = (
            (sum(values) / len(values),) if channels == 1 else tuple(islice(cycle(values), channels))
        )
    return {**config, "input_size": input_size}
