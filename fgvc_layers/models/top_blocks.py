"""HSFA on a ViT's last blocks, which can also run from the tokens that enter them."""

from typing import Any

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn

from fgvc_layers.layers.checks import check_count
from fgvc_layers.layers.hsfa import HSFA

_USUAL_COUNT = 4


class TopBlocks:
    """Joins a ViT's pooled feature to the mean patch token that each of its last `count` blocks gives."""

    def __init__(self, net: Any, count: int) -> None:
        self.indices, self.hsfa = [*range(len(net.blocks))][-count:], HSFA("avg")

    def pool_with_maps(self, net: Any, images: Tensor, stages: list[int]) -> tuple[Tensor, list[Tensor]]:
        indices = sorted({*stages, *self.indices})
        last, maps = net.forward_intermediates(images, indices=indices, norm=True)
        return self._join(net, last, maps[-len(self.indices) :]), [maps[indices.index(i)] for i in stages]

    def tuned(self, net: Any) -> list[nn.Module]:
        """All but the first of the blocks, whose output is their input."""
        return [net.blocks[index] for index in self.indices[1:]]

    def pool_tokens(self, net: Any, tokens: Tensor) -> Tensor:
        """The same feature, from the tokens (B, N, C) that enter `tuned`. Patches may be missing."""
        outputs = [net.norm(tokens), *(net.norm(tokens := block(tokens)) for block in self.tuned(net))]
        return self._join(net, outputs[-1], [x[:, net.num_prefix_tokens :] for x in outputs])

    def _join(self, net: Any, last: Tensor, patches: list[Tensor]) -> Tensor:
        return torch.cat([net.forward_head(last, pre_logits=True), self.hsfa(patches)], dim=1)


def count_top_blocks(net: nn.Module | None, asked: Any) -> int:
    depth = len(net.blocks) if isinstance(net, VisionTransformer) else 0
    count = _USUAL_COUNT * (depth > _USUAL_COUNT) if asked == "auto" else check_count("hsfa_blocks", asked, 0)
    if count > depth:
        raise ValueError(f"hsfa_blocks needs a timm ViT of as many blocks and its own pooling, got {count}")
    return count
