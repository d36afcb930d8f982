"""The epochs of a training run, on one device or several."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from accelerate import PartialState
from accelerate.utils import broadcast, gather_object, reduce
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from fgvc_layers.models import Classifier
from fgvc_layers.training import PredictStep, Recipe, TrainStep
from fgvc_layers.training.recipes import batch_norms
from fgvc_layers.workflow.data.loaders import (
    AugmentedPhotos,
    Normalise,
    Photos,
    SeededShuffle,
    derive_seed,
    make_loader,
)
from fgvc_layers.workflow.data.samples import Sample
from fgvc_layers.workflow.data.splits import TrainingData
from fgvc_layers.workflow.inference import FeatureExtractor, recalls
from fgvc_layers.workflow.progress import progress
from fgvc_layers.workflow.train.checkpoint import Checkpoint, Metrics
from fgvc_layers.workflow.train.frozen_fit import fit_heads, learning_statistics

# Reading the loss makes the host wait for the device, so it is not done at every step.
_STEPS_BETWEEN_READS = 10
_BATCHES_FOR_STATISTICS = 8


@dataclass(frozen=True)
class Machine:
    """How a run computes."""

    state: PartialState
    autocast_dtype: torch.dtype | None
    compile: bool = False
    grad_checkpointing: bool = False
    workers: int | None = None


class Loop:
    """Trains `model`, which is on the machine's device."""

    def __init__(
        self, model: Classifier, photos: TrainingData, recipe: Recipe, seed: int, machine: Machine
    ) -> None:
        self.model, self.photos, self.recipe, self.seed, self.machine = model, photos, recipe, seed, machine
        self.metrics: list[Metrics] = []
        self.state, device = machine.state, machine.state.device
        batch_size = min(recipe.batch_size, len(photos.train) // self.state.num_processes)
        if batch_size < model.min_batch_size:
            raise ValueError(
                f"each device needs a batch of {model.min_batch_size} or more, got {batch_size}; "
                "raise batch_size, or add photos"
            )
        self._scaler = torch.amp.GradScaler(device.type) if machine.autocast_dtype == torch.float16 else None
        self._recomputed: list[Tensor] = []
        if machine.grad_checkpointing:
            model.set_grad_checkpointing()
            norms = [] if recipe.freeze_norms else batch_norms(model.backbone)
            self._recomputed = [buffer for norm in norms for buffer in norm.buffers()]

        paths, targets = photos.numbered(photos.train)
        self._labels = torch.tensor(targets)
        self._order = SeededShuffle(len(paths), seed, self.state.process_index, self.state.num_processes)
        augmented = AugmentedPhotos(model, paths, targets, recipe)
        # A short last batch would upset BatchNorm; other photos are left over in each epoch.
        self._loader = make_loader(
            augmented, batch_size, device, machine.workers, sampler=self._order, drop_last=True
        )
        self._normalise = Normalise(model)

        self.wrapped: nn.Module = model
        if self.state.num_processes > 1:
            # A model's heads may take turns, and its backbone may have layers that no stage needs.
            self.wrapped = DistributedDataParallel(model, find_unused_parameters=True)
        self.optimizer = recipe.make_optimizer(model)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.train_step = TrainStep(
            self.wrapped,
            self.optimizer,
            compile=machine.compile,
            criterion=recipe.make_criterion(self._labels.bincount(minlength=model.num_classes).to(device)),
            backward=self._backward,
            autocast_dtype=machine.autocast_dtype,
            scaler=self._scaler,
            max_grad_norm=recipe.max_grad_norm or None,
            **recipe.loss_options,
        )
        self._val_loader = self._plain_loader(photos.val)  # one for the run, so that its workers last
        self._predict_step = PredictStep(
            model, compile=machine.compile, autocast_dtype=machine.autocast_dtype
        )

    def fit_frozen(self, is_new: Tensor) -> Metrics:
        """Epoch 0: fit the classes marked in `is_new` on features that are taken once."""
        self.model.eval()
        with learning_statistics(self.model) as has_any, torch.no_grad():
            # Outside the step, whose graph would keep these norms in training mode.
            step = PredictStep(self.model, autocast_dtype=self.machine.autocast_dtype)
            for images, _ in islice(
                self._loader, _BATCHES_FOR_STATISTICS * (has_any and self._loader.batch_size != 1)
            ):
                step(self._normalise(images))
        self._agree()
        step = PredictStep(FeatureExtractor(self.model).eval(), autocast_dtype=self.machine.autocast_dtype)
        with torch.no_grad():
            batches = self._predict(self._plain_loader(self.photos.train), "taking features", step)
            inputs = [[x.cpu() for x in self.model.classifier_inputs(batch)] for batch in batches]
        features = [self._gathered(torch.cat(parts)) for parts in zip(*inputs, strict=True)]
        loss = fit_heads(
            self.model, features, self._labels, torch.tensor(self.photos.groups), is_new, self.recipe.balance
        )
        return {"epoch": 0, "train_loss": loss, **self._validate(0)}

    def run_epoch(self) -> Metrics:
        epoch = len(self.metrics) + 1
        return {"epoch": epoch, "train_loss": self.train_epoch(epoch), **self._validate(epoch)}

    def train_epoch(self, epoch: int) -> float:
        """Train for an epoch, and return the mean over its batches of the updates' summed losses."""
        self.wrapped.train()
        if self.recipe.backbone_lr == 0:
            self.model.backbone.eval()
        for norm in batch_norms(self.model.backbone) if self.recipe.freeze_norms else ():
            norm.training = False
        self._order.current_epoch = epoch
        torch.manual_seed(derive_seed(self.seed, epoch, self.state.process_index))
        steps = len(self._loader)
        self.train_step.iteration = (epoch - 1) * steps
        total, mean = torch.zeros((), device=self.state.device), math.nan
        bar = progress(self._loader, f"epoch {epoch}", self.state.is_main_process)
        for done, (images, labels) in enumerate(bar, 1):
            factor = self.recipe.lr_factor(self.train_step.iteration, steps * self.recipe.epochs)
            for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
                group["lr"] = peak * factor
            total += self.train_step(
                self._normalise(images), labels.to(total.device, non_blocking=total.is_cuda)
            ).sum()
            if done % _STEPS_BETWEEN_READS == 0 or done == steps:
                mean = _require_finite(reduce(total, "mean").item() / done, "loss", epoch)
                bar.set_postfix(loss=f"{mean:.3f}", refresh=False)
        return mean

    def checkpoint(self, start: Metrics | None) -> Checkpoint:
        scaler = self._scaler.state_dict() if self._scaler else {}
        return Checkpoint(
            self.model.state_dict(), self.optimizer.state_dict()["state"], scaler, self.metrics, start
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        self.model.load_state_dict(checkpoint.model)
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": checkpoint.optimizer})
        # A fused optimiser pairs elements by their place in memory, and files are never channels-last.
        for parameter, state in self.optimizer.state.items():
            for name, value in state.items():
                if value.shape == parameter.shape:
                    state[name] = torch.empty_like(parameter).copy_(value)
        if self._scaler and checkpoint.scaler:
            self._scaler.load_state_dict(checkpoint.scaler)
        self.metrics = checkpoint.metrics

    def _backward(self, loss: Tensor) -> None:
        # Recomputing a checkpointed BatchNorm would count the batch twice in its running statistics.
        statistics = [buffer.clone() for buffer in self._recomputed]
        loss.backward()
        for buffer, before in zip(self._recomputed, statistics, strict=True):
            buffer.copy_(before)

    def _validate(self, epoch: int) -> Metrics:
        self.model.eval()
        self._agree()
        if not self.photos.val:
            return {"val_top1": None, "val_mean_per_class": None}
        # Compiling for eval mode too would cost more than validation does; it is still replayed.
        with torch.compiler.set_stance("force_eager" if self.machine.compile else "default"):
            tops = [
                logits.max(1) for logits in self._predict(self._val_loader, "validating", self._predict_step)
            ]
        best, guesses = (
            self._gathered(torch.cat([torch.empty(0), *(top[i].cpu() for top in tops)])) for i in (0, 1)
        )
        # The last update can ruin the weights after the last loss was taken.
        _require_finite(best.mean().item(), "model's output", epoch)
        targets = torch.tensor(self.photos.numbered(self.photos.val)[1])
        return {
            "val_top1": 100 * (guesses == targets).double().mean().item(),
            "val_mean_per_class": recalls(guesses, targets).nanmean().item(),
        }

    def _plain_loader(self, samples: list[Sample]) -> DataLoader:
        photos = Photos(self.model, [sample.path for sample in self._share_of(samples)])
        return make_loader(photos, self.recipe.batch_size, self.state.device, self.machine.workers)

    def _predict(self, loader: DataLoader, label: str, step: PredictStep) -> Iterator[Tensor]:
        for images, _ in progress(loader, label, self.state.is_main_process):
            yield step(self._normalise(images)).float()

    def _share_of(self, samples: list[Sample]) -> list[Sample]:
        size = math.ceil(len(samples) / self.state.num_processes)
        return samples[self.state.process_index * size :][:size]

    def _gathered(self, share: Tensor) -> Tensor:
        return torch.cat(gather_object([share])) if self.state.num_processes > 1 else share

    def _agree(self) -> None:
        """Give every process the first one's model, whose statistics and fit may differ from their own."""
        for tensor in self.model.state_dict().values() if self.state.num_processes > 1 else ():
            tensor.copy_(broadcast(tensor.contiguous()))


def _require_finite(value: float, name: str, epoch: int) -> float:
    if not math.isfinite(value):
        raise FloatingPointError(
            f"the {name} became non-finite ({value}) in epoch {epoch}; what was saved before it is kept. "
            "Try lower learning rates"
        )
    return value
