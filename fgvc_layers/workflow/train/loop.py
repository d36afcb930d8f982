"""Fine-tuning's epochs, on one device or several."""

import math

import torch
from accelerate.utils import broadcast, reduce
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fgvc_layers.models import Classifier
from fgvc_layers.training import Recipe, TrainStep
from fgvc_layers.training.cosine_fit import calibrate
from fgvc_layers.training.recipes import batch_norms
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.data.loaders import (
    AugmentedPhotos,
    Normalise,
    SeededShuffle,
    derive_seed,
    make_loader,
)
from fgvc_layers.workflow.inference import class_names
from fgvc_layers.workflow.precision import AUTOCAST_DTYPES
from fgvc_layers.workflow.progress import progress
from fgvc_layers.workflow.scores import accuracy, number_groups
from fgvc_layers.workflow.train.checkpoint import Checkpoint, Metrics
from fgvc_layers.workflow.train.frozen_fit import batches_of
from fgvc_layers.workflow.train.machine import Machine

# Reading the loss makes the host wait for the device, so it is not done at every step.
_STEPS_BETWEEN_READS = 10


@torch.no_grad()
def validate(model: Classifier, val: Fingerprints, balance: bool, scale: float | None) -> Metrics:
    """Score photos that have their features. Given the logits' expected `scale`, refine it on them."""
    line = {"val_top1": None, "val_mean_per_class": None, "logit_scale": scale or 1.0}
    if not len(val):
        return line
    logits = torch.cat([model.forward_head(x).float().cpu() for x in batches_of(model, val)])
    _require_finite(logits.mean().item(), "model's output")  # the last update has no loss after it
    targets, groups = val.targets(class_names(model)), number_groups(val)
    for name, classes in (("val_top1", None), ("val_mean_per_class", targets)):
        line[name], *line[f"{name}_interval"] = accuracy(logits.argmax(1) == targets, groups, classes)  # type: ignore[assignment]
    line["logit_scale"] = scale * float(calibrate(scale * logits[None], targets, balance)) if scale else 1.0
    return line | {"val_photos": len(val), "val_groups": len(groups.unique())}


class Loop:
    """Trains `model`, which is on the machine's device."""

    def __init__(
        self, model: Classifier, train: Fingerprints, recipe: Recipe, seed: int, machine: Machine
    ) -> None:
        self.model, self.recipe, self.seed, self.machine = model, recipe, seed, machine
        self.metrics: list[Metrics] = []
        self.state, device = machine.state, machine.state.device
        batch_size = min(recipe.batch_size, len(train) // self.state.num_processes)
        if batch_size < model.min_batch_size:
            raise ValueError(
                f"each device needs a batch of {model.min_batch_size} or more, got {batch_size}; "
                "raise batch_size, or add photos"
            )
        self._scaler = torch.amp.GradScaler(device.type) if machine.precision == "fp16" else None
        self._recomputed: list[Tensor] = []
        if machine.grad_checkpointing:
            model.set_grad_checkpointing()
            norms = [] if recipe.freeze_norms else batch_norms(model.backbone)
            self._recomputed = [buffer for norm in norms for buffer in norm.buffers()]

        targets = train.targets(class_names(model))
        self._order = SeededShuffle(len(train), seed, self.state.process_index, self.state.num_processes)
        augmented = AugmentedPhotos(model, train.paths.tolist(), targets.tolist(), recipe)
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
            labels = labels.to(total.device, non_blocking=total.is_cuda)
            total += self.train_step(self._normalise(images), labels).sum()
            if done % _STEPS_BETWEEN_READS == 0 or done == steps:
                mean = _require_finite(reduce(total, "mean").item() / done, f"loss of epoch {epoch}")
                bar.set_postfix(loss=f"{mean:.3f}", refresh=False)
        # Each process's BatchNorm statistics are its own; the first one's are kept.
        for tensor in self.model.buffers() if self.state.num_processes > 1 else ():
            tensor.copy_(broadcast(tensor.contiguous()))
        self.model.eval()
        return mean

    def checkpoint(self, start: Metrics | None) -> Checkpoint:
        scaler = self._scaler.state_dict() if self._scaler else {}
        state = self.optimizer.state_dict()["state"]
        return Checkpoint(self.model.state_dict(), state, scaler, self.metrics, start)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.model.load_state_dict(checkpoint.model)
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": checkpoint.optimizer})
        # A fused optimiser pairs elements in memory order, and files are never channels-last.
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


def _require_finite(value: float, name: str) -> float:
    if not math.isfinite(value):
        raise FloatingPointError(
            f"the {name} became non-finite; what was saved is kept. Try lower learning rates"
        )
    return value
