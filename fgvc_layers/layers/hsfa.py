"""TransIFC's stage aggregation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fgvc_layers.functional.checks import check_choice, check_pair
from fgvc_layers.functional.layout import INPUT_FORMATS, as_tokens, check_tokens_or_map
from fgvc_layers.functional.pooling import adaptive_pool, global_pool

Pool = str | nn.Module


class HierarchicalStageAggregation(nn.Module):
    """Pool each stage's output, flatten and concatenate: (B, D) (TransIFC, Liu et al. 2023).

    Takes a sequence of stages, each tokens (B, N, C) or a 4-D map laid out as `input_fmt`.

    Args:
        pool: "max", "avg", a module, or a sequence with one of those for each stage. A module is
            handed tokens (B, N, C), so `HSFA(pool=FFA(reduce="mean"))` is the TransIFC+ form.
        output_size: The grid that "max" and "avg" pool to. Above 1 it needs maps, and each stage is
            flattened channel by channel in either layout.
        input_fmt: "NCHW" or "NHWC".

    >>> HSFA()([torch.randn(2, 64, 28, 28), torch.randn(2, 196, 128)]).shape
    torch.Size([2, 192])
    """

    def __init__(
        self,
        pool: Pool | Sequence[Pool] | nn.ModuleList = "max",
        output_size: int | Sequence[int] = 1,
        input_fmt: str = "NCHW",
    ) -> None:
        super().__init__()
        check_choice("input_fmt", input_fmt, INPUT_FORMATS)
        self.input_fmt = input_fmt
        self.output_size = check_pair("output_size", output_size)
        self.one_pool_per_stage = isinstance(pool, (list, tuple, nn.ModuleList))
        pools: list[Any] = list(pool) if isinstance(pool, (list, tuple, nn.ModuleList)) else [pool]
        if not pools:
            raise ValueError(f"pool must hold one entry for each stage, got {pool!r}")
        self.pools = nn.ModuleList(entry if isinstance(entry, nn.Module) else _Pool(entry) for entry in pools)

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        if not isinstance(stages, (list, tuple)):
            raise TypeError(f"stages must be a list or tuple, got {type(stages).__name__}; for one, pass [x]")
        if not stages:
            raise ValueError("stages must hold at least one tensor, got none")
        pools = [*self.pools] * (1 if self.one_pool_per_stage else len(stages))
        if len(pools) != len(stages):
            raise ValueError(f"pool has {len(pools)} entries, one for each stage, got {len(stages)} stages")
        pooled = [self._pool(pool, stage) for pool, stage in zip(pools, stages, strict=True)]
        if any(part.shape[0] != pooled[0].shape[0] for part in pooled[1:]):
            raise ValueError(f"stages must share a batch size, got {[tuple(s.shape) for s in stages]}")
        return torch.cat(pooled, dim=1)

    def _pool(self, pool: nn.Module, stage: Tensor) -> Tensor:
        check_tokens_or_map("each stage", stage, self.input_fmt)
        if not isinstance(pool, _Pool):
            return pool(as_tokens(stage, self.input_fmt)).flatten(1)
        if self.output_size == (1, 1):
            return global_pool(stage, pool.kind, self.input_fmt)
        if stage.ndim == 3:
            raise ValueError(
                f"output_size={self.output_size} needs 4-D maps, got tokens {tuple(stage.shape)}; "
                "reshape them to a map, or use output_size=1"
            )
        channels_first = stage if self.input_fmt == "NCHW" else stage.permute(0, 3, 1, 2)
        return adaptive_pool(channels_first, pool.kind, self.output_size).flatten(1)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, input_fmt={self.input_fmt!r}"


class _Pool(nn.Module):
    """Holds the place of a "max" or "avg" among the pools."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        check_choice("pool, unless a module,", kind, ("max", "avg"))
        self.kind = kind

    def extra_repr(self) -> str:
        return repr(self.kind)


HSFA = HierarchicalStageAggregation
