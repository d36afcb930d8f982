"""What every model shares: timm's vocabulary, parameter groups, and the record of its arguments."""

from abc import ABC, abstractmethod
from typing import Any, TypeVar

from torch import Tensor, nn

from fgvc_layers.functional.checks import check_count
from fgvc_layers.models.backbone import Backbone

_NET = "backbone.net."

Model = TypeVar("Model", bound="Classifier")


class Classifier(nn.Module, ABC):
    """A backbone and the new layers on it. `model(images)` gives logits (B, num_classes).

    Attributes:
        num_features: The width of `forward_features`, and of the output when `num_classes` is 0.
        pretrained_cfg: timm's record of the preprocessing and the class names.
    """

    num_features: int

    def __init__(self, method: str, backbone: Backbone, num_classes: int, options: dict[str, Any]) -> None:
        super().__init__()
        self.backbone = backbone
        self.num_classes = check_count("num_classes", num_classes, minimum=0)
        self._options = options
        first_conv = backbone.net.pretrained_cfg.get("first_conv") or ()
        self.pretrained_cfg: dict[str, Any] = {
            **backbone.data_config,
            "architecture": f"fgvc_{method}",
            "num_classes": self.num_classes,
            "fixed_input_size": backbone.fixed_input_size,
            "first_conv": [
                _NET + name for name in ([first_conv] if isinstance(first_conv, str) else first_conv)
            ],
        }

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
        return {
            **self.backbone.args,
            **self._options,
            "num_classes": self.num_classes,
            "pretrained_backbone": False,
        }

    @abstractmethod
    def forward_features(self, images: Tensor) -> Tensor:
        """The joined features (B, num_features) of normalised images (B, C, H, W)."""

    @abstractmethod
    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        """Logits from `forward_features`' result; with `pre_logits`, that result itself."""

    @abstractmethod
    def get_classifier(self) -> nn.Module:
        """The last linear layer; for PMG, one for each head."""

    @abstractmethod
    def _resize_classifier(self, num_classes: int) -> None: ...

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def reset_classifier(self, num_classes: int) -> None:
        """Start new last layers for `num_classes` classes, and forget the class names."""
        self._resize_classifier(check_count("num_classes", num_classes, minimum=0))
        self.num_classes = self.pretrained_cfg["num_classes"] = num_classes
        self.pretrained_cfg.pop("label_names", None)

    def _adopt(self, module: nn.Module) -> Any:
        """Give a new module this model's device, dtype and mode."""
        return module.to(next(self.backbone.parameters())).train(self.training)

    def _with_classes(self, classifier: nn.Sequential, fresh: nn.Sequential) -> nn.Sequential:
        """Keep the hidden layers that `classifier` has learned, and take the last layer from `fresh`."""
        if len(classifier) == 0 or len(fresh) == 0:
            return self._adopt(fresh)
        classifier[-1] = self._adopt(fresh[-1])
        return classifier

    def stage_layers(self) -> list[nn.Module]:
        """The layer to hook for each stage, shallow to deep. `as_map` reads their outputs."""
        return list(self.backbone.taps)

    def as_map(self, output: Tensor, stage: int) -> Tensor:
        """The output of `stage_layers()[stage]`, or its gradient, as a map (B, C, H, W)."""
        return output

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
        return {_NET + name for name in listed} | added

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """The backbone's groups for timm's layer-wise decay; the new layers fall into the last."""
        return _prefixed(self.backbone.net.group_matcher(coarse))

    def parameter_groups(self, backbone_lr: float, head_lr: float) -> list[dict[str, Any]]:
        """Two groups for an optimiser: the pretrained backbone, then the new layers."""
        backbone: list[nn.Parameter] = []
        new: list[nn.Parameter] = []
        for name, parameter in self.named_parameters():
            (backbone if name.startswith(_NET) and not _is_added_position(name) else new).append(parameter)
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
