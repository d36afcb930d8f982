"""The one adapter between a network and our heads."""

from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any

import timm
import torch
from torch import Tensor, fx, nn

from fgvc_layers.functional.checks import check_count, check_pair, check_tensor
from fgvc_layers.models import submodules
from fgvc_layers.models.attention import choose_attention
from fgvc_layers.models.probe import blank_image, choose_stages, evaluating, find_producers, find_taps
from fgvc_layers.models.timm_networks import create_network, prune

# A saved model's `backbone` starts with this where the user built the network.
OWN_MODULE = "module:"


class Backbone(nn.Module):
    """A network as a source of stage maps (B, C, H, W), shallow to deep, and of its pooled feature.

    Args:
        backbone: A timm name, or any module that takes images. A module is used as it is.
        pretrained_backbone: Load a timm name's pretrained weights, which are kept in `cache_dir`.
        img_size: One side, or (height, width).
        in_chans: The images' channel count.
        stages: timm's feature indices, rising; or the names of the submodules whose outputs are the
            stages. "auto" takes a timm network's last `num_stages` stages, by default up to four.
        drop_path_rate: A timm name's stochastic depth; "auto" is 0.1 where it has any.
        backbone_args: More arguments for `timm.create_model`.
        pooled: Keep the whole network, for `pool`. Otherwise a timm name loses what no stage needs.

    Attributes:
        net: The network.
        taps: One `nn.Identity` for each stage, through which its map passes.
        channels, sizes: Each stage's channel count, and its (H, W) at `img_size`.
        num_features: The width of `pool`'s result, with `pooled`.
        args: The arguments above as resolved, which build it again without a download.

    >>> Backbone("resnet18", pretrained_backbone=False, img_size=64, num_stages=2).sizes
    [(4, 4), (2, 2)]
    """

    given: set[str]

    @torch.inference_mode(False)  # the probe reads an autograd graph
    def __init__(
        self,
        backbone: str | nn.Module,
        *,
        pretrained_backbone: bool = True,
        img_size: int | Sequence[int] = 448,
        in_chans: int = 3,
        stages: str | Sequence[int] | Sequence[str] = "auto",
        drop_path_rate: float | str = "auto",
        backbone_args: dict[str, Any] | None = None,
        cache_dir: Any = None,
        num_stages: int | None = None,
        pooled: bool = False,
    ) -> None:
        super().__init__()
        self.input_size = (check_count("in_chans", in_chans), *check_pair("img_size", img_size))
        self.pooled, self.is_own = pooled, isinstance(backbone, nn.Module)
        self.args: dict[str, Any] = {"img_size": list(self.input_size[1:]), "in_chans": in_chans}
        if isinstance(backbone, nn.Module):
            if backbone_args or drop_path_rate not in ("auto", 0):
                raise ValueError(
                    "backbone_args and drop_path_rate are for timm names; build the module with them"
                )
            self.net: Any = backbone
            self.args["backbone"] = name = OWN_MODULE + type(backbone).__name__
        elif not isinstance(backbone, str):
            raise TypeError(f"backbone must be a timm name or an nn.Module, got {type(backbone).__name__}")
        elif (name := backbone).startswith(OWN_MODULE):
            raise ValueError(
                f"this model stands on a {name.removeprefix(OWN_MODULE)} that was built outside timm's "
                "registry; open it in Python, with load(folder, backbone=a_fresh_one)"
            )
        try:
            if not self.is_own:
                self.net, args = create_network(
                    name, pretrained_backbone, self.input_size, drop_path_rate, backbone_args or {}, cache_dir
                )
                self.args |= args
                choose_attention(self.net)
            self._find_stages(stages, num_stages)
        except (AssertionError, IndexError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"backbone {name!r} cannot be used at {self.input_size[1]} x {self.input_size[2]} px: "
                f"{str(error) or type(error).__name__}"
            ) from error
        self.args |= {"stages": self.stages, "pretrained_backbone": False}

    def __new__(cls, *_: Any, **options: Any) -> "Backbone":
        backbone = super().__new__(cls)
        backbone.given = set(options)  # `register` must tell what a factory's own body has set
        return backbone

    def _find_stages(self, stages: Any, count: int | None) -> None:
        by_name = isinstance(stages, (list, tuple)) and any(isinstance(stage, str) for stage in stages)
        self.by_name = by_name or (self.is_own and not hasattr(self.net, "forward_intermediates"))
        image = blank_image(self.net, self.input_size)
        if self.by_name:
            with evaluating(self.net), torch.no_grad():
                outputs = submodules.outputs_of(self.net, submodules.find_submodules(self.net, stages), image)
            self.stages: list[Any] = list(stages)
            self.layout = submodules.layout_of(outputs, self.input_size[1:])
            shapes = [self._named_map(output, image).shape[1:] for output in outputs]
        else:
            taps = find_taps(self.net, image)
            self.stages = (
                choose_stages(taps, count) if stages == "auto" else _check_indices(stages, len(taps))
            )
            shapes = [taps[stage].shape for stage in self.stages]
            if not self.pooled and not self.is_own:
                prune(self.net, self.stages, frozenset().union(*(taps[i].parameters for i in self.stages)))
        self.channels = [shape[0] for shape in shapes]
        self.sizes = [(shape[1], shape[2]) for shape in shapes]
        self.taps = nn.ModuleList(nn.Identity() for _ in self.stages)

        args = self.args.get("backbone_args", {})
        is_flexible = args.get("dynamic_img_size") or args.get("strict_img_size") is False
        self.fixed_input_size = bool(self.source_cfg.get("fixed_input_size")) and not is_flexible
        if self.pooled:
            with evaluating(self.net), torch.no_grad():
                self.num_features = self.pool(image).shape[1]

    @property
    def source_cfg(self) -> dict[str, Any]:
        """timm's record of the network's weights; ImageNet's habits where there is none."""
        return timm.models.PretrainedCfg().to_dict() | dict(getattr(self.net, "pretrained_cfg", {}))

    def data_config(self) -> dict[str, Any]:
        """The preprocessing that the pretrained weights expect."""
        config = {key: self.source_cfg[key] for key in ("interpolation", "crop_pct", "crop_mode")}
        for key in ("mean", "std"):
            # To match how timm adapts the first convolution: merged for one channel, repeated for more.
            values, channels = self.source_cfg[key], self.input_size[0]
            config[key] = (
                (sum(values) / len(values),) if channels == 1 else tuple(islice(cycle(values), channels))
            )
        return config

    def forward(self, images: Tensor, stage: int | None = None) -> list[Tensor]:
        """Every stage's map, or that of `stage` alone without running the layers after it."""
        return self._run(images, stage, with_pooled=False)[1]

    def pool(self, images: Tensor) -> Tensor:
        """The feature (B, num_features) that the network's own classifier reads.

        Where stages are named, that is the last one's class token, or else its average.
        """
        if self.by_name or self.is_own:
            return self.pool_with_maps(images, -1)[0]
        return self.net(check_images(images, self.input_size, self.fixed_input_size))

    def pool_with_maps(self, images: Tensor, stage: int | None = None) -> tuple[Tensor, list[Tensor]]:
        """The results of `pool` and of `forward`, from one pass."""
        if not self.pooled:
            raise ValueError(
                "the pooled feature needs the whole network; build the Backbone with pooled=True"
            )
        return self._run(images, stage, with_pooled=True)

    def _run(self, images: Tensor, stage: int | None, with_pooled: bool) -> tuple[Any, list[Tensor]]:
        images = check_images(images, self.input_size, self.fixed_input_size)
        every = list(range(len(self.stages)))
        wanted, pooled = every if stage is None else [every[stage]], None
        if self.by_name:
            read = every if with_pooled else wanted
            outputs = submodules.outputs_of(
                self.net, [self.net.get_submodule(self.stages[i]) for i in read], images
            )
            found = {i: self._named_map(output, images) for i, output in zip(read, outputs, strict=True)}
            maps, last = [found[i] for i in wanted], found[read[-1]]
            if with_pooled:
                has_class_token = (
                    outputs[-1].ndim == 3 and outputs[-1].shape[1] > last.shape[2] * last.shape[3]
                )
                pooled = outputs[-1][:, 0] if has_class_token else last.mean((2, 3))
        else:
            maps = self.net.forward_intermediates(
                images,
                indices=[self.stages[i] for i in wanted],
                norm=True,
                stop_early=not with_pooled,
                intermediates_only=not with_pooled,
            )
            if with_pooled:
                pooled, maps = self.net.forward_head(maps[0], pre_logits=True), maps[1]
        return pooled, [self.taps[i](stage_map) for i, stage_map in zip(wanted, maps, strict=True)]

    def _named_map(self, output: Tensor, images: Tensor) -> Tensor:
        grid = submodules.patch_grid(output.shape[1], images.shape[2:]) if output.ndim == 3 else ()
        return submodules.output_as_map(output, self.layout, grid)

    def stage_layers(self) -> list[nn.Module]:
        """The layer to hook for each stage: one that the model's output depends on."""
        if not self.pooled:
            return list(self.taps)
        # The pooled feature bypasses the taps, so the network's own modules stand in for them.
        if self.by_name:
            return submodules.find_submodules(self.net, self.stages)
        stages, image = list(self.stages), blank_image(self.net, self.input_size)
        if getattr(self.net, "global_pool", None) == "token" and self.sizes[0] == self.sizes[-1]:
            # The last block's patches never reach the class token, so they explain nothing.
            stages[-1] = min(stages[-1], len(self.net.feature_info) - 2)
        shapes = zip(stages, self.channels, self.sizes, self.taps, strict=True)
        return [[*find_producers(self.net, image, stage, c, size), tap][0] for stage, c, size, tap in shapes]

    def as_map(self, output: Any, stage: int) -> Tensor:
        """The output of `stage_layers()[stage]`, or its gradient, as a map (B, C, H, W)."""
        output = submodules.first_tensor(output)
        is_nhwc = output.shape[1:] == (*self.sizes[stage], self.channels[stage])
        if is_nhwc and len(set(output.shape[1:])) == 1:
            stated = self.layout if self.by_name else getattr(self.net, "output_fmt", None)
            is_nhwc = self.pooled and stated == "NHWC"
        return submodules.output_as_map(output, "NHWC" if is_nhwc else "NCHW", self.sizes[stage])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Backbone":
        """Every move to another device comes through here."""
        super()._apply(fn, recurse)
        if not self.is_own:
            choose_attention(self.net)
        return self


@fx.wrap
def check_images(images: Tensor, input_size: Sequence[int], is_fixed: bool) -> Tensor:
    check_tensor("images", images, "(B, C, H, W)")
    channels, height, width = input_size
    if images.shape[1] != channels:
        raise ValueError(
            f"images must be (B, {channels}, H, W), got {tuple(images.shape)}; "
            "put channels second, or build the model with another in_chans"
        )
    if is_fixed and images.shape[2:] != (height, width):
        raise ValueError(
            f"this model takes {height} x {width} px images only, got {tuple(images.shape)}; "
            "resize them, or build the model with another img_size"
        )
    return images


def _check_indices(stages: Any, count: int) -> list[int]:
    if not isinstance(stages, (list, tuple)) or not stages:
        raise ValueError(f"stages must be 'auto', or a list of feature indices or of names, got {stages!r}")
    absolute = [check_count("each of stages", stage, minimum=-count) % count for stage in stages]
    if max(stages) >= count or absolute != sorted(set(absolute)):
        raise ValueError(f"stages must be rising indices below {count}, got {stages!r}")
    return absolute
