"""TransIFC: FFA on the last stage and HSFA on the earlier ones, under one head."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fgvc_layers.layers.checks import check_choice, check_count, check_fraction
from fgvc_layers.layers.ffa import FFA, SCORERS, Selection, select_tokens
from fgvc_layers.layers.hsfa import HSFA
from fgvc_layers.layers.layout import as_tokens
from fgvc_layers.models.backbone import Backbone
from fgvc_layers.models.classifier import Classifier, new_linear, renewed
from fgvc_layers.models.position import POSITION_EMBEDDINGS, add_position_embedding
from fgvc_layers.models.registry import register

_DEFAULT_BACKBONE = "swin_base_patch4_window12_384.ms_in22k"
_PAPERS_K, _TOKENS_FOR_EACH_KEPT = 30, 5
_PAPER_RECIPE = {
    "epochs": 30,  # the paper gives no number
    "batch_size": 8,
    "optimizer": "adamw",
    "backbone_lr": 1e-4,
    "head_lr": 1e-4,
    "weight_decay": 0.05,
    "loss": "map",
    "similarity": "l2",
    "reduce": "flatten",
    "last_average": False,
    "branch_norm": False,
}
_REGISTRATION = {
    "recipes": {"transifc_paper": _PAPER_RECIPE},
    "former_defaults": {"residual": False},
    # Models were once saved with a pool_size that pool="ffa" ignored.
    "migrate": lambda args: args | {"pool_size": 1} if args.get("pool") == "ffa" else args,
}


class TransIFC(Classifier):
    """The TransIFC model (Liu et al. 2023). Build it with `transifc` or `transifc_plus`.

    Its features are, in order: HSFA's stages, FFA's tokens, and the last stage's average or, with
    `residual`, the backbone's own pooled feature.
    """

    sums_classifiers = True

    def __init__(self, backbone: Backbone, num_classes: int, options: dict[str, Any]) -> None:
        stages = len(backbone.stages)
        # HSFA takes the last stage too when nothing else would read it.
        num_pooled = stages - (options["ffa"] or options["last_average"]) if options["hsfa"] else 0
        selecting = [*range(num_pooled if options["pool"] == "ffa" else 0), *[stages - 1] * options["ffa"]]
        options["k"] = _resolve_k(options, backbone, selecting)
        options["pos_embed"] = add_position_embedding(backbone, options["pos_embed"])
        super().__init__(backbone, num_classes, drop_rate=options["drop_rate"])
        self.factory_args.update(options)
        self.last_average, self.residual = options["last_average"], options["residual"]
        self.hidden_dim, self.num_pooled = options["hidden_dim"], num_pooled
        kind = _ShrinkingFFA if options["shrink_k"] else FFA
        selectors = [kind(k, options["similarity"], options["reduce"]) for k in options["k"]]
        pool = selectors[:num_pooled] if options["pool"] == "ffa" else options["pool"]
        self.hsfa = HSFA(pool, options["pool_size"]) if num_pooled else None
        self.ffa = selectors[-1] if options["ffa"] else None

        kept = options["k"] if options["reduce"] == "flatten" else [1] * stages
        cells = kept if options["pool"] == "ffa" else [options["pool_size"] ** 2] * stages
        self.branch_widths = widths = [backbone.channels[i] * cells[i] for i in range(num_pooled)]
        widths += [backbone.channels[-1] * kept[-1]] if options["ffa"] else []
        widths += backbone.channels[-1:] if self.last_average and not self.residual else []
        self.num_features = sum(widths) + backbone.num_features
        self.norms = nn.ModuleList(map(nn.LayerNorm if options["branch_norm"] else nn.Identity, widths))
        self.head = nn.Sequential()
        self.replace_classifier(num_classes)

    def forward_features(self, images: Tensor) -> Tensor:
        pooled, maps = (
            self.backbone.pool_with_maps(images) if self.residual else (None, self.backbone(images))
        )
        branches = []
        if self.hsfa is not None:
            branches += self.hsfa(maps[: self.num_pooled]).split(self.branch_widths[: self.num_pooled], dim=1)
        if self.ffa is not None:
            branches.append(self.ffa(maps[-1]))
        if self.last_average and pooled is None:
            branches.append(maps[-1].mean((2, 3)))
        branches = [norm(branch) for norm, branch in zip(self.norms, branches, strict=True)]
        return torch.cat(branches if pooled is None else [*branches, pooled], dim=1)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        if pre_logits or not self.num_classes:
            return features
        branches, pooled = self._split(features)
        if not self.residual:
            return self.head(branches)
        return self.fc(pooled) + self.head(branches) if self.branch_widths else self.fc(pooled)

    def _split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return features[:, : sum(self.branch_widths)], features[:, sum(self.branch_widths) :]

    def classifier_inputs(self, features: Tensor) -> list[Tensor]:
        branches, pooled = self._split(features)
        return [pooled] * self.residual + [self.head[:-1](branches)] * bool(self.branch_widths)

    def named_logits(self, features: Tensor) -> dict[str, Tensor]:
        return {"backbone": self.fc(self._split(features)[1])} if self.residual else {}

    def overlays(self, images: Tensor) -> dict[str, Tensor]:
        if self.ffa is None:
            return {}
        (last,) = self.backbone(images, -1)
        _, indices, scores = self.ffa.select(last)
        kept = torch.zeros_like(scores, dtype=torch.bool).scatter(1, indices, True)
        found = {f"FFA's {indices.shape[1]} tokens": kept, "FFA's scores": scores}
        return {title: values.unflatten(1, last.shape[2:]) for title, values in found.items()}

    def get_classifier(self) -> nn.Module:
        if not self.num_classes:
            return nn.Identity()
        return nn.ModuleList([self.fc, *self.head[-1:]]) if self.residual else self.head[-1]

    def replace_classifier(self, num_classes: int) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        if num_classes and (width := sum(self.branch_widths)):
            if self.hidden_dim:
                layers.update(hidden=nn.Linear(width, self.hidden_dim), act=nn.GELU())
            layers.update(drop=self.drop, fc=nn.Linear(self.hidden_dim or width, num_classes))
        if self.residual:
            self.fc = new_linear(self.backbone.num_features, num_classes, like=self)
            for parameter in layers["fc"].parameters() if layers else ():
                nn.init.zeros_(parameter)  # so the model starts as the plain backbone
        self.head = renewed(self.head, nn.Sequential(layers), like=self)


class _ShrinkingFFA(FFA):
    """Keeps every token of a map that has fewer than k."""

    def select(self, x: Tensor, mask: Tensor | None = None) -> Selection:
        tokens = as_tokens(x)
        return select_tokens(tokens, min(self.k, tokens.shape[1]), self.similarity, mask)


def _resolve_k(options: dict[str, Any], backbone: Backbone, selecting: list[int]) -> list[int]:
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
        if value > count and stage in selecting and not options["shrink_k"]:
            raise ValueError(
                f"k must not exceed the {count} tokens of stage {stage} at img_size="
                f"{backbone.args['img_size']}, got {value}; lower it, raise img_size, or use k='auto'"
            )
    return given


@register(
    **_REGISTRATION,
    presets={
        "transifc_swin_tiny": {"backbone": "swin_tiny_patch4_window7_224.ms_in1k"},
        "transifc_swin_base": {},
    },
)
def transifc(
    backbone: str | nn.Module = _DEFAULT_BACKBONE,
    num_classes: int = 1000,
    *,
    ffa: bool = True,
    hsfa: bool = True,
    k: int | Sequence[int] | str = "auto",
    shrink_k: bool | str = "auto",
    similarity: str = "distance",
    reduce: str = "mean",
    pool: str = "max",
    pool_size: int = 1,
    last_average: bool = True,
    residual: bool | str = "auto",
    branch_norm: bool = True,
    pos_embed: str = "auto",
    hidden_dim: int | str = "auto",
    drop_rate: float = 0.1,
    **backbone_options: Any,
) -> TransIFC:
    """Build TransIFC on any backbone.

    The defaults depart from the paper, whose literal form is `similarity="l2",
    reduce="flatten", last_average=False, branch_norm=False`; docs/papers.md says why.

    Args:
        ffa, hsfa: Whether each branch is there.
        k: The tokens that FFA keeps, or a count for each stage; "auto" is a fifth of them, and at
            most 30. Without `last_average`, or with "flatten", it is 30, or all if fewer.
        shrink_k: Keep all tokens of an image too small for k; "auto" does so for the default k.
        similarity: FFA's scorer: "distance", "l2" or "cosine".
        reduce: Take the "mean" of the kept tokens, or "flatten" them.
        pool: How HSFA pools a stage: "max", "avg", or "ffa" (TransIFC+).
        pool_size: The side of the grid that "max" and "avg" pool to.
        last_average: Read the whole of the last stage too, and not only FFA's tokens.
        residual: Do so through the backbone's own pooled feature, with a linear classifier to whose
            logits the branches add, from zero. False averages the stage, as one more branch.
        branch_norm: Put a LayerNorm on each branch.
        pos_embed: "learnable", "sine" or "none"; "auto" is "learnable" where the backbone has a
            patch projection and no such embedding.
        hidden_dim, drop_rate: The width of the branches' hidden layer, and its dropout. "auto" is 0, for
            none, with `residual`, and otherwise 512.
        backbone_options: Those of `Backbone`: `pretrained_backbone`, `img_size`, `stages` and so on.

    >>> transifc("resnet18", 10, pretrained_backbone=False, img_size=64)(torch.randn(2, 3, 64, 64)).shape
    torch.Size([2, 10])
    """
    check_choice("similarity", similarity, SCORERS)
    check_choice("reduce", reduce, ("mean", "flatten"))
    check_choice("pool", pool, ("max", "avg", "ffa"))
    check_choice("pos_embed", pos_embed, POSITION_EMBEDDINGS)
    check_choice("shrink_k", shrink_k, ("auto", True, False))
    residual = last_average if residual == "auto" else residual
    switches = {"ffa": ffa, "hsfa": hsfa, "last_average": last_average, "branch_norm": branch_norm}
    switches["residual"] = residual  # type: ignore[assignment]
    for name, value in switches.items():
        check_choice(name, value, (True, False))
    if not (ffa or hsfa or last_average):
        raise ValueError("one of ffa, hsfa and last_average must be True, got all three False")
    if residual and not last_average:
        raise ValueError("residual=True needs last_average=True, got False")
    if pool == "ffa" and pool_size != 1:
        raise ValueError(f"pool_size is for 'max' and 'avg', got {pool_size} with pool='ffa'; set k instead")
    hidden_dim = (0 if residual else 512) if hidden_dim == "auto" else hidden_dim
    options = {
        **switches,
        "k": k,
        "shrink_k": (k == "auto" and reduce == "mean") if shrink_k == "auto" else shrink_k,
        "similarity": similarity,
        "reduce": reduce,
        "pool": pool,
        "pool_size": check_count("pool_size", pool_size),
        "pos_embed": pos_embed,
        "hidden_dim": check_count("hidden_dim", hidden_dim, minimum=0),
        "drop_rate": check_fraction("drop_rate", drop_rate),
    }
    return TransIFC(Backbone(backbone, pooled=bool(residual), **backbone_options), num_classes, options)


@register(**_REGISTRATION, presets={"transifc_plus_swin_base": {}})
def transifc_plus(
    backbone: str | nn.Module = _DEFAULT_BACKBONE,
    num_classes: int = 1000,
    *,
    pool: str = "ffa",
    **options: Any,
) -> TransIFC:
    """Build TransIFC+: `transifc`, with FFA in place of each of HSFA's max pools.

    >>> transifc_plus("resnet18", 0, pretrained_backbone=False, img_size=64, k=[16, 8, 4, 2]).num_features
    1472
    """
    return transifc(backbone, num_classes, pool=pool, **options)
