"""Compiling a model block by block, so that repeated blocks share one compilation."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from timm.layers import DropPath
from torch import Tensor, nn

# One class of block is compiled for each stage's shape, mode and batch size; torch stops at 8.
_COMPILATIONS_PER_CLASS = 128


class CompiledBlocks:
    """Compiled copies of a model's innermost repeated blocks, which the model runs only inside `in_use`."""

    def __init__(self, model: nn.Module) -> None:
        device = next(model.parameters()).device
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        for block in repeated_blocks(model):
            self._forwards[block] = torch.compile(block.forward, dynamic=False)
            for child in block.children():
                if type(child) is DropPath and child.scale_by_keep and child.drop_prob < 1:
                    self._forwards[child] = _DropPath(child, device).forward

    @contextmanager
    def in_use(self) -> Iterator[None]:
        config: Any = torch.compiler.config
        try:
            with ExitStack() as undo, config.patch(recompile_limit=_COMPILATIONS_PER_CLASS):
                for module, forward in self._forwards.items():
                    undo.enter_context(patch.object(module, "forward", forward))
                yield
        except RuntimeError as error:
            if not (cause := getattr(error, "inner_exception", None)):  # the compiler's errors have one
                raise
            line = str(cause).partition("\n")[0]
            raise OSError(f"compiling failed ({line}); it needs a C++ compiler, or leave it off") from error


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The innermost modules that have weighted children, sit in a list, and are of a repeated class."""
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


class _DropPath:
    """timm's DropPath with its rate in a tensor: as a float, each block's rate costs a compilation."""

    def __init__(self, original: DropPath, device: torch.device) -> None:
        self.original, self.keep = original, torch.tensor(1 - original.drop_prob, device=device)

    def forward(self, x: Tensor) -> Tensor:
        if not self.original.training:
            return x
        kept = torch.rand(x.shape[0], *[1] * (x.ndim - 1), device=x.device) < self.keep
        return x * (kept / self.keep).to(x.dtype)
