"""Fine-tuning's epochs, on one device or several."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast, gather_object, reduce
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fgvc_layers.models import Classifier
from fgvc_layers.training import Recipe, TrainStep
from fgvc_layers.training.recipes import batch_norms
from fgvc_layers.workflow.data import loaders
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.inference import FeatureReader, class_names
from fgvc_layers.workflow.precision import AUTOCAST_DTYPES
from fgvc_layers.workflow.progress import progress
from fgvc_layers.workflow.train.token_cache import HalfOfTheTokens, TokenCache

_STEPS_BETWEEN_READS = 10  # reading the loss makes the host wait for the device


@dataclass(frozen=True)
class Machine:
    """How a run computes."""

    state: PartialState
    precision: str
    compile: bool
    grad_checkpointing: bool
    workers: int | None

    def reader(self, model: Classifier, photos: Fingerprints, label: str) -> FeatureReader:
        """It does not compile, which would cost more than the pass does."""
        return FeatureReader(model, photos.paths.tolist(), self.precision, workers=self.workers, label=label)

    def feature_taker(
        self, model: Classifier, photos: Fingerprints, label: str, cache: TokenCache | None = None
    ) -> Callable[[], Any]:
        """A function that gives `photos` the model's current features. Each process takes its share."""
        size = math.ceil(len(photos) / self.state.num_processes)
        share = photos[self.state.process_index * size :][:size]
        reader = self.reader(model, share, label)

        def take() -> Fingerprints:
            features = torch.empty(len(share), model.num_features)
            for rows, batch in cache.features(share, label) if cache else reader:
                features[rows] = batch.float().cpu()
            features = torch.cat(gather_object([features])) if self.state.num_processes > 1 else features
            return replace(photos, features=features.numpy())

        return take


class Loop:
    """Trains `model`, which is on the machine's device; with a `cache`, only its top blocks and heads."""

    def __init__(
        self, model: Classifier, train: Fingerprints, recipe: Recipe, seed: int, machine: Machine, cache: Any
    ) -> None:
        self.model, self.recipe, self.seed, self.processes = model, recipe, seed, machine.state
        device, count = machine.state.device, machine.state.num_processes
        size = max(min(recipe.batch_size, len(train) // count), model.min_batch_size)
        if size * count > len(train):
            raise ValueError(f"each of {count} device(s) needs {size} training photo(s); add some")
        self._scaler = torch.amp.GradScaler(device.type, enabled=machine.precision == "fp16")
        norms = batch_norms(model.backbone) if machine.grad_checkpointing and not recipe.freeze_norms else []
        self._recomputed = [buffer for norm in norms for buffer in norm.buffers()]

        targets = train.targets(class_names(model))
        self._count, self._draws = (
            len(train),
            list[tuple[int, int]](),
        )  # each epoch refills this sampler
        workers = 0 if cache else machine.workers  # workers would share one position in the cache's file
        if cache:
            net, self._to_input = cache, cache.to_input
            photos: Any = HalfOfTheTokens(cache, train.digests, targets.tolist())
        else:
            net, self._to_input = model, loaders.Normalise(model)
            photos = loaders.AugmentedPhotos(model, train.paths.tolist(), targets.tolist(), recipe)
        # A short last batch would upset BatchNorm; other photos are left over in each epoch.
        self._loader = loaders.make_loader(photos, size, device, workers, sampler=self._draws, drop_last=True)
        # A model's heads may take turns, and its backbone may have layers that no stage needs.
        with self._frozen_backbone():
            self.wrapped = DistributedDataParallel(net, find_unused_parameters=True) if count > 1 else net
        self.optimizer = recipe.make_optimizer(model)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.train_step = TrainStep(
            self.wrapped,
            self.optimizer,
            compile=machine.compile,
            criterion=recipe.make_criterion(targets.bincount(minlength=model.num_classes).to(device)),
            backward=self._backward,
            autocast_dtype=AUTOCAST_DTYPES[machine.precision],
            scaler=self._scaler,
            max_grad_norm=recipe.max_grad_norm or None,
            **recipe.loss_options,
        )

    def train_epoch(self, epoch: int) -> float:
        """Train for an epoch, and return the mean over its batches of the updates' summed losses."""
        self.wrapped.train()
        if self.recipe.backbone_lr == 0:
            self.model.backbone.eval()
        for norm in batch_norms(self.model.backbone) if self.recipe.freeze_norms else ():
            norm.training = False
        process, count = self.processes.process_index, self.processes.num_processes
        draws = loaders.epoch_draws(self._count, self.seed, epoch)
        self._draws[:] = draws[process : len(draws) // count * count : count]  # an equal share for each
        torch.manual_seed(loaders.derive_seed(self.seed, epoch, process))
        steps = len(self._loader)
        self.train_step.iteration = (epoch - 1) * steps
        total, mean = torch.zeros((), device=self.processes.device), math.nan
        with self._frozen_backbone():
            for done, (images, labels) in enumerate(bar := progress(self._loader, f"epoch {epoch}"), 1):
                factor = self.recipe.lr_factor(self.train_step.iteration, steps * self.recipe.epochs)
                for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
                    group["lr"] = peak * factor
                labels = labels.to(total.device, non_blocking=total.is_cuda)
                total += self.train_step(self._to_input(images), labels).sum()
                if done % _STEPS_BETWEEN_READS == 0 or done == steps:
                    mean = require_finite(reduce(total, "mean").item() / done, f"loss of epoch {epoch}")
                    bar.set_postfix(loss=f"{mean:.3f}", refresh=False)
        # Each process has BatchNorm statistics of its own; the first one's are kept.
        for tensor in self.model.buffers() if count > 1 else ():
            tensor.copy_(broadcast(tensor.contiguous()))
        self.model.eval()
        return mean

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """A checkpoint's tensors, and the loss scale. Seeds and rates follow from the epoch's number."""
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in state.items()}
        return tensors, self._scaler.state_dict()

    def restore(self, tensors: dict[str, Tensor], scaler: dict[str, Any]) -> None:
        weights, moments = dict[str, Tensor](), defaultdict[int, Any](dict)
        for key, tensor in tensors.items():
            owner, *index, name = key.split("/")
            (weights if owner == "model" else moments[int(index[0])])[name] = tensor
        self.model.eval().load_state_dict(weights)
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": dict(moments)})
        # A fused optimiser pairs elements in memory order, and files are never channels-last.
        for parameter, state in self.optimizer.state.items():
            for name, value in state.items():
                if value.shape == parameter.shape:
                    state[name] = torch.empty_like(parameter).copy_(value)
        if scaler:
            self._scaler.load_state_dict(scaler)

    @contextmanager
    def _frozen_backbone(self) -> Iterator[None]:
        """At a rate of 0, spare the backbone its backward pass."""
        parameters = () if self.recipe.backbone_lr else self.model.backbone.parameters()
        frozen = nn.ParameterList(p for p in parameters if p.requires_grad).requires_grad_(False)
        try:
            yield
        finally:
            frozen.requires_grad_(True)

    def _backward(self, loss: Tensor) -> None:
        # Recomputing a checkpointed BatchNorm would count the batch twice in its running statistics.
        statistics = [buffer.clone() for buffer in self._recomputed]
        loss.backward()
        for buffer, before in zip(self._recomputed, statistics, strict=True):
            buffer.copy_(before)


def require_finite(value: float, name: str) -> float:
    if not math.isfinite(value):
        raise FloatingPointError(f"the {name} became non-finite; what was saved is kept. Try lower rates")
    return value
