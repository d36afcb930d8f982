"""Compiling a model block by block: repeated blocks share one compilation."""

from collections import Counter

import torch
from timm.layers import DropPath
from torch import Tensor, nn


def compile_blocks(model: nn.Module) -> None:
    """Compile, in place, the model's innermost repeated blocks. Its `state_dict` does not change."""
    for block in repeated_blocks(model):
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
