"""TransIFC's stage aggregation."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fgvc_layers.layers.checks import check_pair, list_settings
from fgvc_layers.layers.dispatch import is_exporting
from fgvc_layers.layers.layout import as_map, as_tokens, check_layout, global_max, without_prefix

Pool = str | nn.Module
Stages = Sequence[Tensor] | Mapping[str, Tensor]


class HierarchicalStageAggregation(nn.Module):
    """Pool each stage's output, flatten and concatenate: (B, D) (TransIFC, Liu et al. 2023).

    Takes a sequence or dict of stages, each tokens (B, N, C) or a 4-D map laid out as `input_fmt`.

    Args:
        pool: "max", "avg", a module, or a sequence with one of those for each stage. A module is
            handed tokens (B, N, C), so `HSFA(pool=FFA(reduce="mean"))` is TransIFC+.
        output_size: The grid that "max" and "avg" pool to. Above 1 it needs maps, and each stage is
            flattened channel by channel in either layout.
        input_fmt: "NCHW" or "NHWC".
        num_prefix_tokens: Class and register tokens to drop from the front of each stage.

    >>> HSFA()([torch.randn(2, 64, 28, 28), torch.randn(2, 196, 128)]).shape
    torch.Size([2, 192])
    """

    def __init__(
        self,
        pool: Pool | Sequence[Pool] | nn.ModuleList = "max",
        output_size: int | Sequence[int] = 1,
        input_fmt: str = "NCHW",
        num_prefix_tokens: int = 0,
    ) -> None:
        super().__init__()
        self.num_prefix_tokens, self.input_fmt = check_layout(num_prefix_tokens, input_fmt)
        self.output_size = check_pair("output_size", output_size)
        self.one_pool_per_stage = isinstance(pool, (list, tuple, nn.ModuleList))
        pools: list[Any] = list(pool) if isinstance(pool, (list, tuple, nn.ModuleList)) else [pool]
        if not pools:
            raise ValueError(f"pool must hold one entry for each stage, got {pool!r}")
        self.pools = nn.ModuleList(
            entry if isinstance(entry, nn.Module) else _NamedPool(entry, self.output_size, input_fmt)
            for entry in pools
        )

    def forward(self, stages: Stages) -> Tensor:
        pools = list(self.pools)
        return _aggregate(stages, pools, self.one_pool_per_stage, self.num_prefix_tokens, self.input_fmt)

    extra_repr = list_settings


@fx.wrap
def _aggregate(
    stages: Stages, pools: list[nn.Module], one_per_stage: bool, num_prefix_tokens: int, input_fmt: str
) -> Tensor:
    stages = list(stages.values()) if isinstance(stages, dict) else stages
    if not isinstance(stages, (list, tuple)):
        raise TypeError(f"stages must be a list, tuple or dict, got {type(stages).__name__}; try [x]")
    if not stages:
        raise ValueError("stages must hold at least one tensor, got none")
    pools = pools if one_per_stage else pools * len(stages)
    if len(pools) != len(stages):
        raise ValueError(f"pool has {len(pools)} entries, one for each stage, got {len(stages)} stages")
    pooled = []
    for pool, stage in zip(pools, stages, strict=True):
        view = without_prefix if isinstance(pool, _NamedPool) else as_tokens
        pooled.append(pool(view(stage, num_prefix_tokens, input_fmt)).flatten(1))
    if any(part.shape[0] != pooled[0].shape[0] for part in pooled[1:]):
        raise ValueError(f"stages must share a batch size, got {[tuple(s.shape) for s in stages]}")
    return torch.cat(pooled, dim=1)


class _NamedPool(nn.Module):
    """Max or average pooling of tokens, or of a map to a grid of `size`."""

    def __init__(self, kind: str, size: tuple[int, int], input_fmt: str) -> None:
        super().__init__()
        if kind not in ("max", "avg"):
            raise ValueError(f"pool must be a module or one of 'max', 'avg', got {kind!r}")
        self.kind, self.size, self.input_fmt = kind, size, input_fmt

    def forward(self, stage: Tensor) -> Tensor:
        if stage.ndim == 3 and self.size != (1, 1):
            shape, fix = tuple(stage.shape), "reshape them to a map, or use output_size=1"
            raise ValueError(f"output_size={self.size} needs 4-D maps, got tokens {shape}; {fix}")
        x = stage[:, :, None].movedim(3, 1) if stage.ndim == 3 else as_map(stage, 0, self.input_fmt)
        if self.size == (1, 1):
            return global_max(x) if self.kind == "max" else x.mean((2, 3))
        if not is_exporting():
            return (F.adaptive_max_pool2d if self.kind == "max" else F.adaptive_avg_pool2d)(x, self.size)
        # ONNX has no adaptive pooling for sizes that do not divide, so spell the windows out.
        reduce = torch.amax if self.kind == "max" else torch.mean
        for dim, cells in zip((2, 3), self.size, strict=True):
            side = x.shape[dim]
            bounds = [(i * side // cells, ((i + 1) * side + cells - 1) // cells) for i in range(cells)]
            x = torch.stack([reduce(x.narrow(dim, start, end - start), dim) for start, end in bounds], dim)
        return x

    extra_repr = list_settings


HSFA = HierarchicalStageAggregation
