"""TransIFC: FFA on the last stage and HSFA on the earlier ones, under one head."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fgvc_layers.functional import Selection, select_tokens
from fgvc_layers.functional.checks import check_choice, check_count, check_fraction
from fgvc_layers.functional.layout import as_tokens
from fgvc_layers.functional.similarity import SIMILARITIES
from fgvc_layers.layers import FFA, HSFA
from fgvc_layers.models.backbone import Backbone
from fgvc_layers.models.base import Classifier
from fgvc_layers.models.position import POSITION_EMBEDDINGS, add_position_embedding

_DEFAULT_BACKBONE = "swin_base_patch4_window12_384.ms_in22k"
_PAPERS_K, _TOKENS_FOR_EACH_KEPT = 30, 5


class TransIFC(Classifier):
    """The TransIFC model (Liu et al. 2023). Build it with `transifc` or `transifc_plus`.

    Its features are, in order: HSFA's stages, FFA's tokens, and the last stage's average.
    """

    def __init__(self, backbone: Backbone, num_classes: int, options: dict[str, Any]) -> None:
        options = {
            **options,
            "k": _resolve_k(options, backbone),
            "pos_embed": add_position_embedding(backbone, options["pos_embed"]),
        }
        super().__init__("transifc", backbone, num_classes, options)
        self.last_average = options["last_average"]
        selectors = [
            (_ShrinkingFFA if options["shrink_k"] else FFA)(k, options["similarity"], options["reduce"])
            for k in options["k"]
        ]
        selected_widths = [
            channels * (selector.k if selector.reduce == "flatten" else 1)
            for channels, selector in zip(backbone.channels, selectors, strict=True)
        ]

        # HSFA takes the last stage too when nothing else would read it.
        self.num_pooled = len(selectors) - (options["ffa"] or self.last_average) if options["hsfa"] else 0
        self.hsfa: HSFA | None = None
        widths = []
        if self.num_pooled and options["pool"] == "ffa":
            self.hsfa = HSFA(selectors[: self.num_pooled])
            widths += selected_widths[: self.num_pooled]
        elif self.num_pooled:
            self.hsfa = HSFA(options["pool"], options["pool_size"])
            widths += [c * options["pool_size"] ** 2 for c in backbone.channels[: self.num_pooled]]
        self.ffa = selectors[-1] if options["ffa"] else None
        widths += selected_widths[-1:] if options["ffa"] else []
        widths += backbone.channels[-1:] if self.last_average else []

        self.branch_widths, self.num_features = widths, sum(widths)
        self.norms = nn.ModuleList(
            nn.LayerNorm(w) if options["branch_norm"] else nn.Identity() for w in widths
        )
        self.head = self._new_head(num_classes)
        self.pretrained_cfg["classifier"] = ["head.fc"]

    def forward_features(self, images: Tensor) -> Tensor:
        branches = self.pool_stages(self.backbone(images))
        return torch.cat([norm(branch) for norm, branch in zip(self.norms, branches, strict=True)], dim=1)

    def pool_stages(self, maps: list[Tensor]) -> list[Tensor]:
        """Each branch's vectors (B, width), before their norms."""
        branches = []
        if self.hsfa is not None:
            branches += self.hsfa(maps[: self.num_pooled]).split(self.branch_widths[: self.num_pooled], dim=1)
        if self.ffa is not None:
            branches.append(self.ffa(maps[-1]))
        if self.last_average:
            branches.append(maps[-1].mean((2, 3)))
        return branches

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        return features if pre_logits else self.head(features)

    def get_classifier(self) -> nn.Module:
        return self.head[-1] if self.num_classes else nn.Identity()

    def _resize_classifier(self, num_classes: int) -> None:
        self.head = self._with_classes(self.head, self._new_head(num_classes))

    def _new_head(self, num_classes: int) -> nn.Sequential:
        if num_classes == 0:
            return nn.Sequential()
        hidden_dim = self._options["hidden_dim"]
        return nn.Sequential(
            OrderedDict(
                hidden=nn.Linear(self.num_features, hidden_dim),
                act=nn.GELU(),
                drop=nn.Dropout(self._options["drop_rate"]),
                fc=nn.Linear(hidden_dim, num_classes),
            )
        )


class _ShrinkingFFA(FFA):
    """Keeps every token of a map that has fewer than k."""

    def select(self, x: Tensor) -> Selection:
        tokens = as_tokens(x, self.input_fmt)
        return select_tokens(tokens, min(self.k, tokens.shape[1]), self.similarity)


def _resolve_k(options: dict[str, Any], backbone: Backbone) -> list[int]:
    """One k for each stage, checked against the stages that select."""
    k, counts = options["k"], [height * width for height, width in backbone.sizes]
    if k == "auto":
        # Beside the average, which covers the whole image, FFA can keep to the object.
        focused = options["last_average"] and options["reduce"] == "mean"
        return [min(_PAPERS_K, math.ceil(n / _TOKENS_FOR_EACH_KEPT) if focused else n) for n in counts]
    given = list(k) if isinstance(k, (list, tuple)) else [k] * len(counts)
    if len(given) != len(counts):
        raise ValueError(f"k must be one int, or one for each of the {len(counts)} stages, got {k!r}")
    given = [check_count("k", value) for value in given]
    for stage, (value, count) in enumerate(zip(given, counts, strict=True)):
        if value > count:
            raise ValueError(
                f"k must not exceed the {count} tokens of stage {stage} at img_size="
                f"{backbone.args['img_size']}, got {value}; lower it, raise img_size, or use k='auto'"
            )
    return given


def transifc(
    backbone: str = _DEFAULT_BACKBONE,
    num_classes: int = 1000,
    *,
    pretrained_backbone: bool = True,
    img_size: int | Sequence[int] = 448,
    in_chans: int = 3,
    stages: str | Sequence[int] = "auto",
    ffa: bool = True,
    hsfa: bool = True,
    k: int | Sequence[int] | str = "auto",
    shrink_k: bool | str = "auto",
    similarity: str = "distance",
    reduce: str = "mean",
    pool: str = "max",
    pool_size: int = 1,
    last_average: bool = True,
    branch_norm: bool = True,
    pos_embed: str = "auto",
    hidden_dim: int = 512,
    drop_rate: float = 0.1,
    drop_path_rate: float | str = "auto",
    backbone_args: dict[str, Any] | None = None,
) -> TransIFC:
    """Build TransIFC on any timm backbone.

    The defaults depart from the paper, whose literal form is `similarity="l2",
    reduce="flatten", last_average=False, branch_norm=False`; docs/papers.md says why.

    Args:
        backbone: A timm model name.
        num_classes: With 0, the model returns its joined features.
        pretrained_backbone: Load the backbone's pretrained weights.
        img_size: One side, or (height, width).
        in_chans: The images' channel count.
        stages: timm's feature indices, rising; "auto" takes the last four stages.
        ffa, hsfa: Whether each branch is there.
        k: The tokens that FFA keeps, or a count for each stage; "auto" is a fifth of them, and at
            most 30. Without `last_average`, or with "flatten", it is 30, or all if fewer.
        shrink_k: Keep all tokens of an image too small for k; "auto" does so for the default k.
        similarity: FFA's scorer: "distance", "l2" or "cosine".
        reduce: Take the "mean" of the kept tokens, or "flatten" them.
        pool: How HSFA pools a stage: "max", "avg", or "ffa" (TransIFC+).
        pool_size: The side of the grid that "max" and "avg" pool to.
        last_average: Add the last stage's average as a branch.
        branch_norm: Put a LayerNorm on each branch.
        pos_embed: "learnable", "sine" or "none"; "auto" is "learnable" where the backbone has a
            patch projection and no such embedding.
        hidden_dim, drop_rate: The head's width and dropout.
        drop_path_rate: The backbone's stochastic depth; "auto" is 0.1 where it has any.
        backbone_args: More arguments for `timm.create_model`.

    >>> transifc("resnet18", 10, pretrained_backbone=False, img_size=64)(torch.randn(2, 3, 64, 64)).shape
    torch.Size([2, 10])
    """
    check_choice("similarity", similarity, SIMILARITIES)
    check_choice("reduce", reduce, ("mean", "flatten"))
    check_choice("pool", pool, ("max", "avg", "ffa"))
    check_choice("pos_embed", pos_embed, POSITION_EMBEDDINGS)
    check_choice("shrink_k", shrink_k, ("auto", True, False))
    switches = {"ffa": ffa, "hsfa": hsfa, "last_average": last_average, "branch_norm": branch_norm}
    for name, value in switches.items():
        check_choice(name, value, (True, False))
    if not (ffa or hsfa or last_average):
        raise ValueError("one of ffa, hsfa and last_average must be True, got all three False")
    options = {
        **switches,
        "k": k,
        "shrink_k": (k == "auto" and reduce == "mean") if shrink_k == "auto" else shrink_k,
        "similarity": similarity,
        "reduce": reduce,
        "pool": pool,
        "pool_size": check_count("pool_size", pool_size),
        "pos_embed": pos_embed,
        "hidden_dim": check_count("hidden_dim", hidden_dim),
        "drop_rate": check_fraction("drop_rate", drop_rate),
    }
    adapter = Backbone(
        backbone,
        pretrained=pretrained_backbone,
        img_size=img_size,
        in_chans=in_chans,
        stages=stages,
        drop_path_rate=drop_path_rate,
        net_args=backbone_args,
    )
    return TransIFC(adapter, num_classes, options)


def transifc_plus(
    backbone: str = _DEFAULT_BACKBONE,
    num_classes: int = 1000,
    *,
    pretrained_backbone: bool = True,
    img_size: int | Sequence[int] = 448,
    **options: Any,
) -> TransIFC:
    """Build TransIFC+: `transifc`, with FFA in place of each of HSFA's max pools.

    >>> transifc_plus("resnet18", 0, pretrained_backbone=False, img_size=64, k=[16, 8, 4, 2]).num_features
    1472
    """
    options = {"pool": "ffa", **options}
    return transifc(
        backbone, num_classes, pretrained_backbone=pretrained_backbone, img_size=img_size, **options
    )
