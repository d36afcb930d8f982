"""A whole training or prediction step, optionally compiled and replayed as a CUDA graph."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext
from dataclasses import fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fgvc_layers.models.classifier import Classifier, Criterion
from fgvc_layers.training.compilation import CompiledBlocks
from fgvc_layers.training.replay import DeviceRates, Replay
from fgvc_layers.training.update import Update, autocast_to, check_batch


class _Step:
    def __init__(self, model: nn.Module, compile: bool) -> None:
        self.model, self._blocks = model, CompiledBlocks(model) if compile else None
        self._device = next(model.parameters()).device
        # DDP looks for unused parameters on the CPU at each update, which a CUDA graph cannot do.
        distributed = any(isinstance(module, DistributedDataParallel) for module in model.modules())
        can_replay = compile and self._device.type == "cuda" and not distributed
        self.replay = Replay(self._device) if can_replay else None

    def _run(self, function: Callable[..., Tensor], *inputs: Tensor, variant: Hashable) -> Tensor:
        with self._blocks.in_use() if self._blocks else nullcontext():
            if self.replay is None:
                return function(*inputs)
            return self.replay(function, inputs, (variant, self.model.training))


class TrainStep(_Step):
    """Trains on a batch at each call, and returns the loss of each update made: (updates,).

    The model's `losses` says which updates those are.

    Args:
        compile: Compile the model's repeated blocks, for this step alone, and, on one CUDA device, replay the
            whole step as a CUDA graph. That needs a fused optimiser. Replays follow its learning
            rates and draw fresh jigsaws; its other settings stay as they were when recorded.
        options: As for `progressive_step`. `schedule`, `jigsaw` and `grids` are for PMG alone: they go
            to the model's `losses`, as does any other keyword that `progressive_step` lacks.

    >>> from fgvc_layers import transifc
    >>> model = transifc("resnet18", 10, pretrained_backbone=False, img_size=32)
    >>> step = TrainStep(model, torch.optim.AdamW(model.parameter_groups(1e-4, 1e-3), fused=True))
    >>> step(torch.randn(4, 3, 32, 32), torch.arange(4)).shape
    torch.Size([1])
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        compile: bool = False,
        criterion: Criterion = F.cross_entropy,
        **options: Any,
    ) -> None:
        super().__init__(model, compile)
        self.iteration, self._criterion = 0, criterion
        of_update = {field.name: options.pop(field.name) for field in fields(Update) if field.name in options}
        self._update, self._options = Update(optimizer, **of_update), options
        self._owner = owner = next((m for m in model.modules() if isinstance(m, Classifier)), model)
        # Any other module is trained by `Classifier`'s defaults, which never read `self`.
        self._kind: Any = type(owner) if isinstance(owner, Classifier) else Classifier
        accepted = inspect.getfullargspec(self._kind.losses)
        if not accepted.varkw and (unknown := options.keys() - {*accepted.args, *accepted.kwonlyargs}):
            name = type(owner).__name__
            raise TypeError(f"{name} takes no {sorted(unknown)}; schedule, jigsaw and grids are for PMG only")
        if isinstance(owner, Classifier):
            owner.losses_variant(iteration=0, **options)  # refuses bad values
        self._rates = nullcontext if self.replay is None else DeviceRates(optimizer, self._device).in_use

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        options = {**self._options, "iteration": self.iteration}
        check_batch(self._owner, images)

        def losses_of(x: Tensor, y: Tensor) -> Iterator[Tensor]:  # lazy, so that it all runs under autocast
            yield from self._kind.losses(self._owner, self.model, x, y, self._criterion, **options)

        def train(*batch: Tensor) -> Tensor:
            return torch.stack(self._update(losses_of(*batch), images.device))

        variant = self._kind.losses_variant(self._owner, **options)
        with self._rates():
            losses = self._run(train, images, labels, variant=variant)
        self.iteration += 1
        return losses


class PredictStep(_Step):
    """Calls a model in eval mode, without gradients. `compile` is as for `TrainStep`.

    >>> from fgvc_layers import plain
    >>> model = plain("resnet18", 10, pretrained_backbone=False, img_size=32).eval()
    >>> PredictStep(model)(torch.randn(1, 3, 32, 32)).shape
    torch.Size([1, 10])
    """

    def __init__(
        self, model: nn.Module, *, compile: bool = False, autocast_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(model, compile)
        self._autocast_dtype = autocast_dtype

    @torch.no_grad()
    def __call__(self, images: Tensor, *, method: str = "__call__", **forward_options: Hashable) -> Tensor:
        """`method` names another of the model's methods to run, such as "forward_features"."""
        if self.model.training:
            raise ValueError("the model must be in eval mode, got one in train mode; call model.eval()")

        def predict(images: Tensor) -> Tensor:
            with autocast_to(self._autocast_dtype, images.device):
                return getattr(self.model, method)(images, **forward_options)

        return self._run(predict, images, variant=(method, *forward_options.items()))
