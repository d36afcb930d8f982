"""The contract that every model keeps, with a default for all but its features."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from timm.models import group_parameters
from torch import Tensor, nn

from fgvc_layers.layers.checks import check_count, check_fraction
from fgvc_layers.models.backbone import Backbone
from fgvc_layers.models.probe import recording

NET_PREFIX = "backbone.net."
ADDED_POSITION = ".added_position"  # how the name of TransIFC's position embedding ends

Criterion = Callable[[Tensor, Tensor], Tensor]
Forward = Callable[..., Any]


class Classifier(nn.Module, ABC):
    """A backbone and the new layers on it. `model(images)` gives logits (B, num_classes).

    A method needs only `forward_features`; docs/extending.md has a whole one.

    Args:
        num_features: The width of `forward_features`. If it is given, `replace_classifier` is called at
            once. A model that builds its heads later sets the attribute itself.
        drop_rate: Dropout on the features, in `drop`.
        img_size: The model's input, where that is not the backbone's.

    Attributes:
        min_batch_size: The smallest batch that trains.
        sums_classifiers: Whether the logits are the sum of those of `get_classifier`'s layers. The
            frozen fit then weighs them against each other; otherwise it takes them to be averaged.
        pretrained_cfg: timm's record of the preprocessing and the class names.
        unknown_check: What training measured to recognise photos of no known class; otherwise empty.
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
        self.backbone, self.fixed = backbone, backbone.fixed
        self.num_classes = check_count("num_classes", num_classes, minimum=0)
        self.input_size = (backbone.input_size[0], *(img_size or backbone.input_size[1:]))
        first_conv = backbone.source_cfg["first_conv"] or []
        first_convs = [first_conv] if isinstance(first_conv, str) else first_conv
        args = {**backbone.args, "img_size": list(self.input_size[1:]), "num_classes": self.num_classes}
        self.pretrained_cfg: dict[str, Any] = {
            **backbone.data_config(),
            "input_size": self.input_size,
            "num_classes": self.num_classes,
            "fixed_input_size": backbone.fixed_input_size,
            "first_conv": [NET_PREFIX + name for name in first_convs],
            "factory_args": args,  # in this dict, so that timm's `save_for_hf` keeps them too
        }
        self.unknown_check: dict[str, Tensor] = {}
        self.drop = nn.Dropout(check_fraction("drop_rate", drop_rate))
        if num_features is not None:
            self.num_features = num_features
            self.replace_classifier(num_classes)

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

    def new_linear(self, in_features: int | list[int], num_classes: int) -> nn.Module:
        """A classifier with this model's device, dtype and mode; for no classes, the identity."""
        widths = in_features if isinstance(in_features, list) else [in_features]
        layers = [nn.Linear(width, num_classes) for width in widths] if num_classes else [nn.Identity()]
        layer = _NestedLinear(layers) if len(layers) > 1 else layers[0]
        return layer.to(next(self.backbone.parameters())).train(self.training)

    def classifier_inputs(self, features: Tensor) -> list[Tensor]:
        """The input of each layer in `classifiers()`, given `forward_features`' result in eval mode."""
        with recording(layers := self.classifiers().values(), lambda _, inputs, output: inputs[0]) as calls:
            self.forward_head(features)
        return [torch.stack(calls[layer], 1).flatten(1, -2).mean(1) for layer in layers]

    def losses(
        self, forward: Forward, images: Tensor, labels: Tensor, criterion: Criterion, *, iteration: int = 0
    ) -> Iterator[Tensor]:
        """Yield the loss of each update on one batch. The weights are updated after each.

        Call `forward`, and not `self`: it is this model inside any wrapper, such as DDP.
        An override may take more keywords, which `TrainStep` passes on.
        """
        yield criterion(forward(images), labels)

    def losses_variant(self, **options: Any) -> Hashable:
        """A key that is equal where `losses` runs the same layers, so that batches can share a CUDA graph.

        `TrainStep` calls it once when it is built, so it is also the place to refuse bad options.
        """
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

    @property
    def factory_args(self) -> dict[str, Any]:
        """The factory's arguments as resolved, which rebuild this model whatever the defaults become."""
        return self.pretrained_cfg["factory_args"]

    def classifiers(self) -> dict[str, nn.Linear]:
        """`get_classifier`'s linear layers, by their names in the model."""
        names = {module: name for name, module in self.named_modules()}
        return {names[m]: m for m in self.get_classifier().modules() if isinstance(m, nn.Linear)}

    # The rest is timm's interface, and what optimisers need.

    default_cfg = property(lambda self: self.pretrained_cfg)
    head_hidden_size = property(lambda self: self.num_features)

    def reset_classifier(self, num_classes: int) -> None:
        """Start new last layers for `num_classes` classes, and forget the class names."""
        self.replace_classifier(check_count("num_classes", num_classes, minimum=0))
        self.num_classes = self.pretrained_cfg["num_classes"] = self.factory_args["num_classes"] = num_classes
        self.pretrained_cfg["classifier"] = list(self.classifiers())
        self.pretrained_cfg.pop("label_names", None)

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
        added = {name for name, _ in self.named_parameters() if name.endswith(ADDED_POSITION)}
        return {NET_PREFIX + name for name in listed} | added

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """From a parameter's name to its depth, for timm's layer-wise decay. New layers are the deepest."""
        net = self.backbone.net
        # Where timm defines no groups, each child is one, and so is each entry of a list of blocks.
        groups = dict.fromkeys(re.findall(r".*?\.\d+\.|[^.]+", name)[0] for name, _ in net.named_parameters())
        by_child = {"layers": [(re.escape(group), (depth,)) for depth, group in enumerate(groups)]}
        matcher = net.group_matcher(coarse) if hasattr(net, "group_matcher") else by_child
        # The empty name matches no group, and so stands for the new layers.
        named: Any = SimpleNamespace(named_parameters=lambda: [*net.named_parameters(), ("", None)])
        depths = group_parameters(named, matcher, reverse=True)
        return lambda name: depths[name.removeprefix(NET_PREFIX) if name.startswith(NET_PREFIX) else ""]

    def parameter_groups(self, backbone_lr: float, head_lr: float) -> list[dict[str, Any]]:
        """Two groups for an optimiser: the pretrained backbone, then the new layers."""
        groups: list[dict[str, Any]] = [{"params": [], "lr": backbone_lr}, {"params": [], "lr": head_lr}]
        for name, parameter in self.named_parameters():
            is_new = not name.startswith(NET_PREFIX) or name.endswith(ADDED_POSITION)
            groups[is_new]["params"].append(parameter)
        return groups


class _NestedLinear(nn.ModuleList):
    """Sums linear layers that read ever more of the features. The frozen fit weighs them."""

    def forward(self, features: Tensor) -> Any:
        return sum(layer(features[:, : layer.in_features]) for layer in self)


def unwrap(model: nn.Module) -> Classifier:
    """Find our model in whatever wraps it: DDP, `torch.compile`, or a user's module."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, Classifier):
            return module
    raise TypeError(f"model must be or wrap an fgvc_layers Classifier, got {type(model).__name__}")


def renewed(head: nn.Sequential, fresh: nn.Sequential, like: nn.Module) -> nn.Sequential:
    """`fresh` on the device of `like`, with all but its last layer taken from the trained `head`."""
    fresh.to(next(like.parameters())).train(like.training)
    for index in range(min(len(head), len(fresh)) - 1):
        fresh[index] = head[index]
    return fresh
