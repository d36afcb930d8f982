"""Any network as a source of stage maps and a pooled feature."""

from collections.abc import Sequence
from itertools import cycle, islice
from statistics import fmean
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fgvc_layers.layers.checks import check_count, check_pair, check_tensor
from fgvc_layers.models.hooked_stages import HookedStages, output_as_map
from fgvc_layers.models.probe import blank_image, evaluating, first_tensor
from fgvc_layers.models.timm_stages import TimmStages, create_network
from fgvc_layers.models.top_blocks import TopBlocks, count_top_blocks

# A saved model's `backbone` starts with this where the user supplied the network.
USER_MODULE = "module:"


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
        resize_to_patches: Shrink an image that the patches do not divide, so that all of it is seen.
        pooled: Keep the whole network, for `pool`. Otherwise a timm name loses what no stage needs.

    Attributes:
        net: The network.
        taps: One `nn.Identity` for each stage, through which its map passes.
        channels, sizes: Each stage's channel count, and its (H, W) at `img_size`.
        num_features: The width of `pool`'s result, with `pooled`.
        widths: How much of that each classifier reads: the network's own feature, then any that is joined.
        args: The arguments above as resolved, which build it again without a download.

    >>> Backbone("resnet18", pretrained_backbone=False, img_size=64, num_stages=2).sizes
    [(4, 4), (2, 2)]
    """

    fixed: set[str]  # the keywords that the caller passed, so that `register` can tell the hard-coded ones
    top_blocks: TopBlocks | None = None

    @torch.inference_mode(False)  # finding the stages needs an autograd graph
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
        resize_to_patches: bool = True,
        num_stages: int | None = None,
        pooled: bool = False,
    ) -> None:
        super().__init__()
        self.input_size = (check_count("in_chans", in_chans), *check_pair("img_size", img_size))
        self.args: dict[str, Any] = {"img_size": list(self.input_size[1:]), "in_chans": in_chans}
        name = self.args["backbone"] = _name_of(backbone)
        try:
            if isinstance(backbone, str):
                backbone, resolved = create_network(
                    name, pretrained_backbone, self.input_size, drop_path_rate, backbone_args or {}, cache_dir
                )
                self.args |= resolved
            elif backbone_args or drop_path_rate not in ("auto", 0):
                raise ValueError("backbone_args and drop_path_rate are for timm names; build it with them")
            self.net: Any = backbone
            self.pooled, self.resize_to_patches = pooled, resize_to_patches
            self.patching = _patching(self.net)
            image = _fit_patches(blank_image(self.net, self.input_size), *self.patching)
            with evaluating(self.net), torch.no_grad():
                self.adapter = self._adapt(image, stages, num_stages)
                self.num_features = self.adapter.pool(self.net, image).shape[1] if pooled else 0
        except (AssertionError, IndexError, RuntimeError) as error:
            size, cause = " x ".join(map(str, self.input_size[1:])), str(error) or type(error).__name__
            raise ValueError(f"backbone {name!r} cannot be used at {size} px: {cause}") from error
        except ValueError as error:
            raise ValueError(f"backbone {name!r}: {error}") from error

        self.stages: list[Any] = self.adapter.stages
        self.channels = [shape[0] for shape in self.adapter.shapes]
        self.sizes = [(shape[1], shape[2]) for shape in self.adapter.shapes]
        self.widths = [self.num_features]
        self.taps = nn.ModuleList(nn.Identity() for _ in self.stages)
        self.args.update(stages=self.stages, pretrained_backbone=False)
        timm_args = self.args.get("backbone_args", {})
        is_flexible = timm_args.get("dynamic_img_size") or timm_args.get("strict_img_size") is False
        self.fixed_input_size = bool(self.source_cfg.get("fixed_input_size")) and not is_flexible

    def __new__(cls, *_: Any, **options: Any) -> "Backbone":
        backbone = super().__new__(cls)
        backbone.fixed = set(options)
        return backbone

    def _adapt(self, image: Tensor, stages: Any, count: int | None) -> TimmStages | HookedStages:
        by_name = isinstance(stages, (list, tuple)) and any(isinstance(stage, str) for stage in stages)
        if by_name or not hasattr(self.net, "forward_intermediates"):
            return HookedStages(self.net, image, stages)
        return TimmStages(self.net, image, stages, count, prune=not self.pooled and not self.is_user_supplied)

    def join_top_blocks(self, count: int | str) -> None:
        """Lengthen the pooled feature by HSFA's averages of a ViT's last `count` blocks."""
        can_join = self.pooled and isinstance(self.adapter, TimmStages)
        self.args["hsfa_blocks"] = count = count_top_blocks(self.net if can_join else None, count)
        if count:
            self.top_blocks = TopBlocks(self.net, count)
            self.num_features += count * self.channels[-1]
            self.widths.append(self.num_features)

    @property
    def is_user_supplied(self) -> bool:
        """Such a network is trained, but never pruned or added to."""
        return self.args["backbone"].startswith(USER_MODULE)

    @property
    def source_cfg(self) -> dict[str, Any]:
        """timm's record of the network's weights; ImageNet's defaults where there is none."""
        return timm.models.PretrainedCfg().to_dict() | dict(getattr(self.net, "pretrained_cfg", {}))

    def data_config(self) -> dict[str, Any]:
        """The preprocessing that the pretrained weights expect."""
        cfg, channels = self.source_cfg, self.input_size[0]
        config = {key: cfg[key] for key in ("interpolation", "crop_pct", "crop_mode")}
        for key in ("mean", "std"):
            # To match how timm adapts the first convolution: merged for one channel, repeated for more.
            config[key] = (fmean(cfg[key]),) if channels == 1 else tuple(islice(cycle(cfg[key]), channels))
        return config

    def forward(self, images: Tensor, stage: int | None = None) -> list[Tensor]:
        """Every stage's map, or that of `stage` alone without running the layers after it."""
        wanted = self._wanted(stage)
        return self._tapped(self.adapter.maps(self.net, self._prepare(images), wanted), wanted)

    def pool(self, images: Tensor) -> Tensor:
        """The feature (B, num_features) that the network's own classifier reads."""
        if self.top_blocks:
            return self.pool_with_maps(images, -1)[0]
        return self.adapter.pool(self.net, self._prepare(images, pooled=True))

    def pool_with_maps(self, images: Tensor, stage: int | None = None) -> tuple[Tensor, list[Tensor]]:
        """The results of `pool` and of `forward`, from one pass."""
        wanted, images = self._wanted(stage), self._prepare(images, pooled=True)
        if self.top_blocks:
            pooled, maps = self.top_blocks.pool_with_maps(self.net, images, [self.stages[i] for i in wanted])
        else:
            pooled, maps = self.adapter.pool_with_maps(self.net, images, wanted)
        return pooled, self._tapped(maps, wanted)

    def _wanted(self, stage: int | None) -> list[int]:
        every = list(range(len(self.stages)))
        return every if stage is None else [every[stage]]

    def _prepare(self, images: Tensor, pooled: bool = False) -> Tensor:
        if pooled and not self.pooled:
            raise ValueError("the pooled feature needs the whole network; build it with pooled=True")
        images = check_images(images, self.input_size, self.fixed_input_size)
        return _fit_patches(images, *self.patching) if self.resize_to_patches else images

    def _tapped(self, maps: list[Tensor], wanted: list[int]) -> list[Tensor]:
        return [self.taps[i](stage_map) for i, stage_map in zip(wanted, maps, strict=True)]

    def stage_layers(self) -> list[nn.Module]:
        """The layer to hook for each stage: one that the model's output depends on."""
        if not self.pooled:
            return list(self.taps)
        with evaluating(self.net):  # the pooled feature bypasses the taps
            layers = self.adapter.layers(self.net, self._prepare(blank_image(self.net, self.input_size)))
        return [tap if layer is None else layer for layer, tap in zip(layers, self.taps, strict=True)]

    def as_map(self, output: Any, stage: int) -> Tensor:
        """The output of `stage_layers()[stage]`, or its gradient, as a map (B, C, H, W)."""
        output = first_tensor(output)
        is_nhwc = output.shape[1:] == (*self.sizes[stage], self.channels[stage])
        if len(set(output.shape[1:])) == 1:  # C = H = W, so the shape does not show the layout
            is_nhwc = self.pooled and self.adapter.layout == "NHWC"
        return output_as_map(output, "NHWC" if is_nhwc else "NCHW", self.sizes[stage])


def _name_of(backbone: str | nn.Module) -> str:
    if isinstance(backbone, nn.Module):
        return USER_MODULE + type(backbone).__name__
    if not isinstance(backbone, str):
        raise TypeError(f"backbone must be a timm name or an nn.Module, got {type(backbone).__name__}")
    if backbone.startswith(USER_MODULE):
        fix = "open it in Python, with load(folder, backbone=a_fresh_one)"
        raise ValueError(f"this model's backbone is a user-supplied {backbone[len(USER_MODULE) :]}; {fix}")
    return backbone


def _patching(net: nn.Module) -> tuple[Sequence[int], bool]:
    """The patch size of a network that ignores partial patches, else (1, 1); and if it checks sizes."""
    conv = next((module for module in net.modules() if isinstance(module, nn.Conv2d)), None)
    pads = any(getattr(module, "dynamic_img_pad", False) for module in net.modules())
    if conv is None or conv.kernel_size != conv.stride or conv.padding not in ((0, 0), "valid") or pads:
        return (1, 1), False
    return conv.stride, all(getattr(module, "strict_img_size", True) for module in net.modules())


@fx.wrap
def _fit_patches(images: Tensor, patch: Sequence[int], keep_size: bool) -> Tensor:
    """Shrink the images to whole patches. `keep_size` pads them back, with pixels that are never read."""
    height, width = images.shape[2:]
    rows, columns = height % patch[0], width % patch[1]
    if not rows and not columns:
        return images
    shrunk = F.interpolate(images, (height - rows, width - columns), mode="bilinear")
    return F.pad(shrunk, (0, columns, 0, rows)) if keep_size else shrunk


@fx.wrap
def check_images(images: Tensor, input_size: Sequence[int], is_fixed: bool) -> Tensor:
    check_tensor("images", images, "(B, C, H, W)")
    channels, height, width = input_size
    if images.shape[1] != channels:
        fix = "put channels second, or build the model with another in_chans"
        raise ValueError(f"images must be (B, {channels}, H, W), got {tuple(images.shape)}; {fix}")
    if is_fixed and images.shape[2:] != (height, width):
        found = f"got {tuple(images.shape)}; resize them, or build the model with another img_size"
        raise ValueError(f"this model takes {height} x {width} px images only, {found}")
    return images
