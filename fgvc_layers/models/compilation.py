"""Compiling a model block by block: repeated blocks share one compilation."""

from collections import Counter

import torch
from timm.layers import DropPath
from timm.models import ResNet
from torch import Tensor, nn

from fgvc_layers.models.backbone import Backbone


def compile_blocks(model: nn.Module) -> None:
    """Compile, in place, the model's stem and innermost repeated blocks. Its `state_dict` does not change."""
    stems = [
        stem for part in list(model.modules()) if isinstance(part, Backbone) and (stem := _join_stem(part))
    ]
    for block in [*stems, *repeated_blocks(model)]:
        if block._compiled_call_impl is not None:
            continue
        for name, child in block.named_children():
            if type(child) is DropPath and child.scale_by_keep and child.drop_prob < 1:
                setattr(block, name, _DropPath(child, next(model.parameters()).device))
        block.compile(dynamic=False)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Modules with layers of their own that stand in a list beside others of their class."""
    listed = [
        child
        for parent in model.modules()
        if isinstance(parent, (nn.Sequential, nn.ModuleList))
        for child in parent.children()
        if not isinstance(child, (nn.Sequential, nn.ModuleList))
        and any(next(layer.parameters(), None) is not None for layer in child.children())
    ]
    counts = Counter(map(type, listed))
    repeated = {block for block in listed if counts[type(block)] > 1}
    return [block for block in listed if repeated.intersection(block.modules()) == {block}]


def _join_stem(backbone: Backbone) -> nn.Module | None:
    """Make one module of a ResNet's first norm, activation and pool, which work on its largest map."""
    net = backbone.net
    if not isinstance(net, ResNet) or 0 in backbone.stages:  # that stage is read between them
        return None
    if type(net.bn1) is nn.BatchNorm2d and type(net.maxpool) is nn.MaxPool2d and not net.act1.state_dict():
        net.bn1.__class__ = _Stem
        net.bn1.after = nn.Sequential(net.act1, net.maxpool)
        net.act1, net.maxpool = nn.Identity(), _UnlessJoined(net.bn1.after, net._modules)
    return net.bn1 if isinstance(net.bn1, _Stem) else None


class _Stem(nn.BatchNorm2d):
    after: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return self.after(super().forward(x))


class _UnlessJoined(nn.Module):
    """Runs the rest of the stem after all, if its norm has since been swapped (for SyncBatchNorm, say)."""

    def __init__(self, after: nn.Module, siblings: dict[str, nn.Module | None]) -> None:
        super().__init__()
        self.after, self._siblings = after, siblings

    def forward(self, x: Tensor) -> Tensor:
        return x if isinstance(self._siblings["bn1"], _Stem) else self.after(x)


class _DropPath(nn.Module):
    """timm's DropPath with its rate in a tensor: as a float, each block's rate costs a compilation."""

    keep: Tensor

    def __init__(self, original: DropPath, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("keep", torch.tensor(1 - original.drop_prob, device=device), persistent=False)
        self.train(original.training)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        kept = torch.rand(x.shape[0], *[1] * (x.ndim - 1), device=x.device) < self.keep
        return x * (kept / self.keep).to(x.dtype)
