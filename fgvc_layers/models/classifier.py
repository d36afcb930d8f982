"""The contract that every model keeps, with a default for all but its features."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from fgvc_layers.functional.checks import check_count, check_fraction
from fgvc_layers.models.backbone import Backbone

NET_PREFIX = "backbone.net."

Criterion = Callable[[Tensor, Tensor], Tensor]
Model = TypeVar("Model", bound="Classifier")


class Classifier(nn.Module, ABC):
    """A backbone and the new layers on it. `model(images)` gives logits (B, num_classes).

    A method needs only `forward_features`; docs/extending.md has a whole one.

    Args:
        num_features: The width of `forward_features`. Given here, it gets a linear classifier, `fc`.
            A model with heads of its own sets the attribute, and overrides `forward_head`,
            `get_classifier` and `replace_classifier`.
        drop_rate: Dropout on the features, in `drop`.
        img_size: The model's input, where that is not the backbone's.

    Attributes:
        min_batch_size: The smallest batch that trains.
        sums_classifiers: Whether the logits are the sum of those of `get_classifier`'s layers. The
            frozen fit then weighs them against each other; otherwise it fits each alone.
        pretrained_cfg: timm's record of the preprocessing and the class names.
        folder: Where the model was loaded from or trained into, if anywhere.
    """

    min_batch_size = 1
    sums_classifiers = False
    folder: Path | None = None

    def __init__(
        self,
        backbone: Backbone,
        num_classes: int,
        num_features: int | None = None,
        *,
        drop_rate: float = 0.0,
        img_size: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.given = backbone, backbone.given
        self.num_classes = check_count("num_classes", num_classes, minimum=0)
        self.input_size = (backbone.input_size[0], *(img_size or backbone.input_size[1:]))
        first_conv = backbone.source_cfg["first_conv"] or []
        self.pretrained_cfg: dict[str, Any] = {
            **backbone.data_config(),
            "input_size": self.input_size,
            "num_classes": self.num_classes,
            "fixed_input_size": backbone.fixed_input_size,
            "first_conv": [
                NET_PREFIX + n for n in ([first_conv] if isinstance(first_conv, str) else first_conv)
            ],
            # Here, so that they survive timm's own ways of saving too.
            "factory_args": {
                **backbone.args,
                "img_size": list(self.input_size[1:]),
                "num_classes": self.num_classes,
            },
        }
        self.drop = nn.Dropout(check_fraction("drop_rate", drop_rate))
        if num_features is not None:
            self.num_features = num_features
            self.fc = self.new_linear(num_features, num_classes)

    @abstractmethod
    def forward_features(self, images: Tensor) -> Tensor:
        """The joined features (B, num_features) of normalised images (B, C, H, W)."""

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        """Logits from `forward_features`' result; with `pre_logits`, that result itself."""
        return features if pre_logits or not self.num_classes else self.fc(self.drop(features))

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def get_classifier(self) -> nn.Module:
        """The last linear layer, or a list of them."""
        return self.fc

    def replace_classifier(self, num_classes: int) -> None:
        """Put new layers in the place of `get_classifier`'s."""
        self.fc = self.new_linear(self.num_features, num_classes)

    def losses(
        self,
        forward: Callable[..., Any],
        images: Tensor,
        labels: Tensor,
        criterion: Criterion,
        **options: Any,
    ) -> Iterator[Tensor]:
        """Yield the loss of each update on one batch. The weights are updated after each.

        Args:
            forward: This model as its trainer holds it, in DDP perhaps. Call it, and not `self`.
            options: `iteration`, and the recipe's `schedule` and `jigsaw`.
        """
        yield criterion(forward(images), labels)

    def losses_variant(self, **options: Any) -> Hashable:
        """Equal for two batches on which `losses` runs the same layers, and so can share a CUDA graph."""
        return None

    def named_logits(self, features: Tensor) -> dict[str, Tensor]:
        """The logits of each of the model's parts, which `evaluate` scores beside the whole."""
        return {}

    def overlays(self, images: Tensor) -> dict[str, Tensor]:
        """What `explain` draws, by title: heat (B, H, W), a boolean spotlight (B, H, W), or a box (B, 4)."""
        return {}

    def stage_layers(self) -> list[nn.Module]:
        """The layer to hook for each stage, shallow to deep. `as_map` reads their outputs."""
        return self.backbone.stage_layers()

    def as_map(self, output: Tensor, stage: int) -> Tensor:
        """The output of `stage_layers()[stage]`, or its gradient, as a map (B, C, H, W)."""
        return self.backbone.as_map(output, stage)

    @classmethod
    def inside(cls: type[Model], model: nn.Module) -> Model:
        """Find a model of this class in whatever wraps it: DDP, `torch.compile`, or a user's module."""
        for module in model.modules() if isinstance(model, nn.Module) else ():
            if isinstance(module, cls):
                return module
        raise TypeError(f"model must be or wrap an fgvc_layers {cls.__name__}, got {type(model).__name__}")

    @property
    def default_cfg(self) -> dict[str, Any]:
        """timm's other name for `pretrained_cfg`."""
        return self.pretrained_cfg

    @property
    def head_hidden_size(self) -> int:
        """The width of `forward_head(features, pre_logits=True)`."""
        return self.num_features

    @property
    def factory_args(self) -> dict[str, Any]:
        """The factory's arguments as resolved, which rebuild this model whatever the defaults become."""
        return self.pretrained_cfg["factory_args"]

    def classifiers(self) -> dict[str, nn.Linear]:
        """`get_classifier`'s linear layers, by their names in the model."""
        layers = set(self.get_classifier().modules())
        return {name: m for name, m in self.named_modules() if m in layers and isinstance(m, nn.Linear)}

    def reset_classifier(self, num_classes: int) -> None:
        """Start new last layers for `num_classes` classes, and forget the class names."""
        self.replace_classifier(check_count("num_classes", num_classes, minimum=0))
        self.num_classes = self.pretrained_cfg["num_classes"] = self.factory_args["num_classes"] = num_classes
        self.pretrained_cfg["classifier"] = list(self.classifiers())
        self.pretrained_cfg.pop("label_names", None)

    def new_linear(self, in_features: int, num_classes: int) -> nn.Module:
        """A classifier on this model's device and in its dtype; for no classes, the identity."""
        return self._placed(nn.Linear(in_features, num_classes) if num_classes else nn.Identity())

    def _placed(self, module: nn.Module) -> Any:
        return module.to(next(self.backbone.parameters())).train(self.training)

    def _with_last_layer_of(self, fresh: nn.Sequential, classifier: nn.Sequential) -> nn.Sequential:
        """Keep the hidden layers that `classifier` has learned."""
        if len(classifier) == 0 or len(fresh) == 0:
            return self._placed(fresh)
        classifier[-1] = self._placed(fresh[-1])
        return classifier

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Trade time for memory in the backbone, where timm offers it."""
        try:
            self.backbone.net.set_grad_checkpointing(enable)
        except (AssertionError, AttributeError) as error:
            name = self.backbone.args["backbone"]
            raise ValueError(f"timm has no gradient checkpointing for {name!r}; leave it off") from error

    def no_weight_decay(self) -> set[str]:
        """The names of embeddings and position tables, which timm's optimisers exempt from decay."""
        listed: set[str] = getattr(self.backbone.net, "no_weight_decay", set)()
        added = {name for name, _ in self.named_parameters() if _is_added_position(name)}
        return {NET_PREFIX + name for name in listed} | added

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """The backbone's groups for timm's layer-wise decay; the new layers fall into the last."""
        net = self.backbone.net
        if hasattr(net, "group_matcher"):
            return _prefixed(net.group_matcher(coarse))
        # Each child is a group, and so is each entry of a list of blocks.
        names = (re.match(r".*?\.\d+\.|[^.]+", name) for name, _ in net.named_parameters())
        groups = dict.fromkeys(name[0] for name in names if name)
        return _prefixed({"layers": [(re.escape(group), (depth,)) for depth, group in enumerate(groups)]})

    def parameter_groups(self, backbone_lr: float, head_lr: float) -> list[dict[str, Any]]:
        """Two groups for an optimiser: the pretrained backbone, then the new layers."""
        backbone: list[nn.Parameter] = []
        new: list[nn.Parameter] = []
        for name, parameter in self.named_parameters():
            (backbone if name.startswith(NET_PREFIX) and not _is_added_position(name) else new).append(
                parameter
            )
        return [{"params": backbone, "lr": backbone_lr}, {"params": new, "lr": head_lr}]


def _is_added_position(name: str) -> bool:
    return name.endswith(".added_position")


def _prefixed(matcher: Any) -> Any:
    """Move timm's nested (regex, ordinal) patterns under the backbone's prefix."""
    if isinstance(matcher, dict):
        return {group: _prefixed(patterns) for group, patterns in matcher.items()}
    if isinstance(matcher, str):
        return (
            r"^backbone\.net\.(?:" + matcher.removeprefix("^").replace("|^", "|").replace("(?:^", "(?:") + ")"
        )
    return [(_prefixed(pattern), ordinal) for pattern, ordinal in matcher]
