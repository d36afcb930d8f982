"""The epochs of a training run, on one device or several."""

import math
import time

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from fgvc_layers.models import PMG, Classifier
from fgvc_layers.training import PredictStep, Recipe, TrainStep
from fgvc_layers.workflow.batches import (
    AugmentedPhotos,
    Normalise,
    Photos,
    SeededShuffle,
    derive_seed,
    make_loader,
)
from fgvc_layers.workflow.photos import progress_bar
from fgvc_layers.workflow.run_folder import Checkpoint, Metrics
from fgvc_layers.workflow.splitting import TrainingData

# Reading the loss makes the host wait for the device, so it is not done at every step.
_STEPS_BETWEEN_READS = 10


class Loop:
    def __init__(
        self,
        accelerator: Accelerator,
        model: Classifier,
        photos: TrainingData,
        recipe: Recipe,
        seed: int,
        compile: bool,
        autocast_dtype: torch.dtype | None,
        grad_checkpointing: bool,
        workers: int | None,
    ) -> None:
        self.accelerator, self.model, self.photos = accelerator, model, photos
        self.recipe, self.seed = recipe, seed
        self.metrics: list[Metrics] = []
        device = accelerator.device
        batch_size = min(recipe.batch_size, len(photos.train) // accelerator.num_processes)
        if batch_size < (2 if isinstance(model, PMG) else 1):
            raise ValueError(
                f"each device needs a batch of 1 photo or more, and PMG of 2, got {batch_size}; "
                "raise batch_size, or add photos"
            )
        self._scaler = torch.amp.GradScaler(device.type) if autocast_dtype == torch.float16 else None
        if compile and self._scaler:
            raise ValueError(
                "compile needs precision 'bf16' or 'no', got 'fp16', whose loss scaling waits on the host"
            )

        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._recomputed: list[Tensor] = []
        if grad_checkpointing:
            model.set_grad_checkpointing()
            norms = (m for m in model.backbone.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
            self._recomputed = [buffer for norm in norms for buffer in norm.buffers()]

        self._order = SeededShuffle(len(photos.train), seed)
        train_set = AugmentedPhotos(model, *photos.numbered(photos.train))
        val_set = Photos(model, *photos.numbered(photos.val))
        self.optimizer = recipe.make_optimizer(model)
        self.wrapped, self._train_loader, self._val_loader = accelerator.prepare(
            model,
            # A short last batch would upset BatchNorm; other photos are left over in each epoch.
            make_loader(train_set, batch_size, device, workers, sampler=self._order, drop_last=True),
            make_loader(val_set, recipe.batch_size, device, workers),
        )
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._normalise = Normalise(model)
        self._train_step = TrainStep(
            self.wrapped,
            self.optimizer,
            compile=compile,
            schedule=recipe.schedule,
            jigsaw=recipe.jigsaw,
            criterion=recipe.make_criterion(),
            backward=self._backward,
            autocast_dtype=autocast_dtype,
            scaler=self._scaler,
            max_grad_norm=recipe.max_grad_norm or None,
        )
        self._predict_step = PredictStep(self.wrapped, compile=compile, autocast_dtype=autocast_dtype)

    def run_epoch(self) -> Metrics:
        epoch, start = len(self.metrics) + 1, time.perf_counter()
        loss = self.train_epoch(epoch)
        metrics = {"epoch": epoch, "train_loss": loss, "val_top1": self._validate(epoch)}
        self.metrics.append(metrics)
        return {**metrics, "seconds": time.perf_counter() - start}

    def checkpoint(self) -> Checkpoint:
        scaler = self._scaler.state_dict() if self._scaler else {}
        return Checkpoint(self.model.state_dict(), self.optimizer.state_dict()["state"], scaler, self.metrics)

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
        self.accelerator.backward(loss)
        for buffer, before in zip(self._recomputed, statistics, strict=True):
            buffer.copy_(before)

    def train_epoch(self, epoch: int) -> float:
        """Train for an epoch, and return the mean over its batches of the updates' summed losses."""
        self.wrapped.train()
        self._order.current_epoch = epoch
        torch.manual_seed(derive_seed(self.seed, epoch, self.accelerator.process_index))
        steps = len(self._train_loader)
        self._train_step.iteration = (epoch - 1) * steps
        total, mean = torch.zeros((), device=self.accelerator.device), math.nan
        bar = progress_bar(self._train_loader, f"epoch {epoch}", self.accelerator.is_main_process)
        for done, (images, labels) in enumerate(bar, 1):
            factor = self.recipe.lr_factor(self._train_step.iteration, steps * self.recipe.epochs)
            for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
                group["lr"] = peak * factor
            total += self._train_step(self._normalise(images), labels).sum()
            if done % _STEPS_BETWEEN_READS == 0 or done == steps:
                mean = self._require_finite(total, "loss", epoch) / done
                bar.set_postfix(loss=f"{mean:.3f}", refresh=False)
        return mean

    def _validate(self, epoch: int) -> float:
        self.wrapped.eval()
        correct = total = torch.zeros((), device=self.accelerator.device)
        for images, labels in progress_bar(self._val_loader, "validating", self.accelerator.is_main_process):
            # Compiling for eval mode too would cost more than validation does; it is still replayed.
            with torch.compiler.set_stance("force_eager"):
                logits = self._predict_step(self._normalise(images))
            # This drops the photos that were repeated to give every device a full batch.
            correct = correct + self.accelerator.gather_for_metrics(logits.argmax(1) == labels).sum()
            total = total + logits.float().mean()
        # The last update can ruin the weights after the last loss was taken.
        self._require_finite(total, "model's output", epoch)
        return 100 * correct.item() / len(self.photos.val)

    def _require_finite(self, value: Tensor, name: str, epoch: int) -> float:
        """The mean of `value` over the processes, which all stop together if it is not finite."""
        mean = self.accelerator.reduce(value, "mean").item()
        if not math.isfinite(mean):
            kept = (
                f"the checkpoint of epoch {epoch - 1} is kept" if epoch > 1 else "no checkpoint was written"
            )
            raise FloatingPointError(
                f"the {name} became non-finite ({mean}) in epoch {epoch}; {kept}. Try lower learning rates"
            )
        return mean
