"""TransIFC: FFA on the last stage and HSFA on the earlier ones, under one head."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fgvc_layers.layers.checks import check_choice, check_count
from fgvc_layers.layers.ffa import FFA, Selection, select_tokens
from fgvc_layers.layers.hsfa import HSFA
from fgvc_layers.layers.layout import as_tokens
from fgvc_layers.models.backbone import Backbone
from fgvc_layers.models.classifier import Classifier, renewed
from fgvc_layers.models.position import add_position_embedding
from fgvc_layers.models.registry import register

_SWIN_T, _SWIN_B = "swin_tiny_patch4_window7_224.ms_in1k", "swin_base_patch4_window12_384.ms_in22k"
_PAPERS_K, _TOKENS_FOR_EACH_KEPT = 30, 5
_PAPER_MODEL = {"similarity": "l2", "reduce": "flatten", "last_average": False, "branch_norm": False}
_PAPER_RECIPE = {"epochs": 30, "batch_size": 8, "loss": "map"}  # the paper gives no number of epochs
_PAPER_RECIPE |= {"optimizer": "adamw", "backbone_lr": 1e-4, "head_lr": 1e-4, "weight_decay": 0.05}
_REGISTRATION = {
    "recipes": {"transifc_paper": _PAPER_RECIPE | _PAPER_MODEL},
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
        backbone = self.backbone
        pooled, maps = backbone.pool_with_maps(images) if self.residual else (None, backbone(images))
        branches = []
        if self.hsfa is not None:
            branches += self.hsfa(maps[: self.num_pooled]).split(self.branch_widths[: self.num_pooled], dim=1)
        if self.ffa is not None:
            branches.append(self.ffa(maps[-1]))
        if self.last_average and pooled is None:
            branches.append(maps[-1].mean((2, 3)))
        branches = [norm(branch) for norm, branch in zip(self.norms, branches, strict=True)]
        return torch.cat(branches if pooled is None else [*branches, pooled], dim=1)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Any:
        if pre_logits or not self.num_classes:
            return features
        parts = [self.head(features[:, : sum(self.branch_widths)])] if self.branch_widths else []
        return sum([*self.named_logits(features).values(), *parts])

    def named_logits(self, features: Tensor) -> dict[str, Tensor]:
        return {"backbone": self.fc(features[:, sum(self.branch_widths) :])} if self.residual else {}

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
            self.fc = self.new_linear(self.backbone.num_features, num_classes)
            for parameter in layers["fc"].parameters() if layers else ():
                nn.init.zeros_(parameter)  # so the model starts as the plain backbone
        self.head = renewed(self.head, nn.Sequential(layers), like=self)


class _ShrinkingFFA(FFA):
    """Keeps every token of a map that has fewer than k."""

    def select(self, x: Tensor, mask: Tensor | None = None) -> Selection:
        tokens = as_tokens(x)
        return select_tokens(tokens, min(self.k, tokens.shape[1]), self.similarity, mask)


def _resolve_k(options: dict[str, Any], backbone: Backbone, selecting: list[int]) -> list[int]:
    """One k for each stage. It must fit the stages in `selecting`, those that FFA runs on."""
    k, counts = options["k"], [height * width for height, width in backbone.sizes]
    if k == "auto":
        # The average already covers the whole image, so FFA needs only the tokens on the object.
        focused = options["last_average"] and options["reduce"] == "mean"
        return [min(_PAPERS_K, math.ceil(n / _TOKENS_FOR_EACH_KEPT) if focused else n) for n in counts]
    given = list(k) if isinstance(k, (list, tuple)) else [k] * len(counts)
    if len(given) != len(counts):
        raise ValueError(f"k must be one int, or one for each of the {len(counts)} stages, got {k!r}")
    given = [check_count("k", value) for value in given]
    for stage, (value, count) in enumerate(zip(given, counts, strict=True)):
        if value > count and stage in selecting and not options["shrink_k"]:
            where = f"stage {stage} at img_size={backbone.args['img_size']}"
            fix = "lower it, raise img_size, or use k='auto'"
            raise ValueError(f"k must not exceed the {count} tokens of {where}, got {value}; {fix}")
    return given


@register(**_REGISTRATION, presets={"transifc_swin_tiny": {"backbone": _SWIN_T}, "transifc_swin_base": {}})
def transifc(
    backbone: str | nn.Module = _SWIN_B,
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
    """Build TransIFC on any backbone. docs/models.md has a table of the arguments.

    `ffa`, `hsfa` and `last_average` switch its three branches: the last stage's `k` most distinctive
    tokens, each earlier stage under `pool`, and the whole last stage. `backbone_options` are those of
    `Backbone`. The defaults depart from the paper, whose own model is `similarity="l2",
    reduce="flatten", last_average=False, branch_norm=False`; docs/papers.md says why.

    >>> transifc("resnet18", 10, pretrained_backbone=False, img_size=64)(torch.randn(2, 3, 64, 64)).shape
    torch.Size([2, 10])
    """
    options = dict(locals())  # so far, only the arguments
    del options["backbone"], options["num_classes"], options["backbone_options"]
    options["residual"] = residual = last_average if residual == "auto" else residual
    options["shrink_k"] = (k == "auto" and reduce == "mean") if shrink_k == "auto" else shrink_k
    hidden_dim = (0 if residual else 512) if hidden_dim == "auto" else hidden_dim
    options["hidden_dim"] = check_count("hidden_dim", hidden_dim, minimum=0)
    options["pool_size"] = check_count("pool_size", pool_size)
    check_choice("reduce", reduce, ("mean", "flatten"))
    check_choice("pool", pool, ("max", "avg", "ffa"))
    check_choice("pos_embed", pos_embed, ("auto", "learnable", "sine", "none"))
    for name in ("ffa", "hsfa", "last_average", "branch_norm", "residual", "shrink_k"):
        check_choice(name, options[name], (True, False))
    if not (ffa or hsfa or last_average):
        raise ValueError("one of ffa, hsfa and last_average must be True, got all three False")
    if residual and not last_average:
        raise ValueError("residual=True needs last_average=True, got False")
    if pool == "ffa" and pool_size != 1:
        raise ValueError(f"pool_size is for 'max' and 'avg', got {pool_size} with pool='ffa'; set k instead")
    return TransIFC(Backbone(backbone, pooled=bool(residual), **backbone_options), num_classes, options)


@register(**_REGISTRATION, presets={"transifc_plus_swin_base": {}})
def transifc_plus(
    backbone: str | nn.Module = _SWIN_B, num_classes: int = 1000, *, pool: str = "ffa", **options: Any
) -> TransIFC:
    """Build TransIFC+: `transifc`, with FFA in place of each of HSFA's max pools.

    >>> transifc_plus("resnet18", 0, pretrained_backbone=False, img_size=64, k=[16, 8, 4, 2]).num_features
    1472
    """
    return transifc(backbone, num_classes, pool=pool, **options)
