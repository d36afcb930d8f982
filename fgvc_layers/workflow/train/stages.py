"""The stages of a run: the frozen fit, the epochs of fine-tuning, and the model that is saved."""

import logging
import math
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from fgvc_layers.models import Classifier
from fgvc_layers.models.saving import UNKNOWN_FILE, WEIGHTS_FILE, read_tensors
from fgvc_layers.training import Recipe
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.data.tables import write_table
from fgvc_layers.workflow.scores import with_interval
from fgvc_layers.workflow.train.checkpoint import Metrics, RunFolder
from fgvc_layers.workflow.train.frozen_fit import cross_validate, review, scale_logits, set_classifiers
from fgvc_layers.workflow.train.growing import Inheritance
from fgvc_layers.workflow.train.loop import Loop, validate
from fgvc_layers.workflow.train.machine import Machine

_log = logging.getLogger("fgvc_layers.workflow.train.run")

# A fit is so sure of its photos that they would teach the backbone nothing, so fine-tuning scales it down.
_SOFTENING = 0.4


@dataclass
class Stages:
    """Every process computes each stage, and the main one writes it.

    Attributes:
        doubts_val: The validation photos came from the training split, so their labels are checked too.
        first: Epoch 0's line, if the run has one.
    """

    model: Classifier
    train: Fingerprints
    val: Fingerprints
    recipe: Recipe
    seed: int
    machine: Machine
    folder: RunFolder
    doubts_val: bool
    first: Metrics | None = None

    def __post_init__(self) -> None:
        self.is_main, self._began = self.machine.state.is_main_process, time.perf_counter()

    def fit_frozen(self, inherited: Inheritance, is_tuned: bool) -> None:
        """Epoch 0, on the new photos and the inherited ones."""
        model, kept, balance = self.model, inherited.kept, self.recipe.balance
        if not model.classifiers() or any(layer.bias is None for layer in model.classifiers().values()):
            raise ValueError("the frozen fit needs linear classifiers with a bias; set frozen_fit=false")
        # Later epochs have no features of the inherited validation photos, and must be comparable.
        val = self.val if self.recipe.epochs else self.val + inherited.val
        train = self.train[np.array([label not in kept for label in self.train.labels])] + inherited.train
        loss, suspects = 0.0, list[Any]()
        if len(train):
            fitted = cross_validate(model, train, balance, centred=not kept)
            set_classifiers(model, fitted, train, kept)
        line = validate(model, val, balance, 1.0 if is_tuned and not kept else None)
        scale_logits(model, line.pop("logit_scale"))
        if kept:
            _log.warning(
                f"{len(kept)} class(es) keep their weights, since no features of them are stored, so `unknown` is off"
            )
        else:
            loss, suspects = review(model, fitted, train, val, is_tuned)
        self.first = {
            "epoch": 0,
            "train_loss": loss,
            **line,
            "frozen_top1": line["val_top1"],
            "kept_epoch": 0,
        }
        if self.is_main:
            self.folder.write_fit(model, train, val, is_tuned)
            self._write_suspects(suspects)

    def fine_tune(self, resuming: bool) -> list[Metrics]:
        """Run the epochs that are left, save the model, and return the lines of its metrics."""
        model, folder, from_main = self.model, self.folder, self.machine.from_main
        checkpoint = from_main(folder.read_checkpoint) if resuming else None
        if resuming and not checkpoint:  # it has finished
            return self._adopt(
                from_main(read_tensors, folder.path / WEIGHTS_FILE)[0], from_main(folder.metrics)
            )
        self.first = checkpoint.start if checkpoint else self.first
        if self.first and not checkpoint and not self.recipe.epochs:
            return self._finish([self.first])
        with _frozen(model.backbone if self.recipe.backbone_lr == 0 else nn.Identity()):
            loop = Loop(model, self.train, self.recipe, self.seed, self.machine)
            softening = _SOFTENING if self.first and self.recipe.backbone_lr else 1.0
            if checkpoint:
                loop.restore(checkpoint)
            elif self.first:
                from_main(folder.write_frozen_fit, model.state_dict())
                scale_logits(model, softening)
                self._save_epoch(loop)
            del checkpoint
            has_fallback = bool(self.first) and from_main(lambda: bool(folder.frozen_fit()))
            take_val, val = self.machine.feature_taker(model, self.val, "validating"), None
            for epoch in range(len(loop.metrics) + 1, self.recipe.epochs + 1):
                line = {"epoch": epoch, "train_loss": loop.train_epoch(epoch)}
                line |= validate(
                    model, val := take_val(), self.recipe.balance, 1 / softening if self.first else None
                )
                line["frozen_top1"] = self.first["val_top1"] if self.first else None  # type: ignore[assignment]
                loop.metrics.append(
                    line | {"kept_epoch": 0 if has_fallback and _has_collapsed(line) else epoch}
                )
                self._save_epoch(loop)
        if self.first and has_fallback and (loop.metrics or [self.first])[-1].get("kept_epoch") == 0:
            self._adopt(from_main(folder.frozen_fit), [])
            return self._finish([*loop.metrics, self.first])
        return self._finish_tuned(loop.metrics, take_val() if val is None else val)

    def _finish_tuned(self, lines: list[Metrics], val: Fingerprints) -> list[Metrics]:
        """The features have changed, so `unknown` and `--init` need them afresh."""
        scale_logits(self.model.eval(), lines[-1].get("logit_scale", 1.0))
        train, is_tuned = self.machine.feature_taker(self.model, self.train, "taking features")(), True
        if self.model.classifiers():
            _, suspects = review(
                self.model, cross_validate(self.model, train, self.recipe.balance), train, val, is_tuned
            )
            if self.is_main:
                self.folder.write_fit(self.model, train, val, is_tuned)
                if not self.first:  # epoch 0's list is the better: the model had not yet learned the labels
                    self._write_suspects(suspects)
        return self._finish(lines)

    def _adopt(self, weights: dict[str, Any], lines: list[Metrics]) -> list[Metrics]:
        self.model.load_state_dict(weights)
        self.model.unknown_check = self.machine.from_main(read_tensors, self.folder.path / UNKNOWN_FILE)[0]
        return lines

    def _write_suspects(self, suspects: list[Any]) -> None:
        doubted = {*self.train.paths, *(self.val.paths if self.doubts_val else ())}
        rows = [row for row in suspects if row[0] in doubted]
        write_table(
            self.folder.path / "suspects.csv", ("path", "label", "predicted", "probability"), rows, True
        )
        if rows:
            _log.info(
                f"{len(rows)} label(s) to check are in {self.folder.path / 'suspects.csv'}, worst first"
            )

    def _save_epoch(self, loop: Loop) -> None:
        if not self.is_main:
            return
        line = (lines := loop.metrics or [self.first or {}])[-1]
        self.folder.write_checkpoint(loop.checkpoint(self.first))
        scaled = {f"{name}.{kind}" for name in self.model.classifiers() for kind in ("weight", "bias")}
        weights = (
            self.folder.frozen_fit()
            if line["kept_epoch"] == 0
            else {
                name: x * line["logit_scale"] if name in scaled else x
                for name, x in self.model.state_dict().items()
            }
        )
        self.folder.publish(self.model, weights, lines, self.first)
        seconds, self._began = time.perf_counter() - self._began, time.perf_counter()
        _log.info(
            f"epoch {line['epoch']}/{self.recipe.epochs}: loss {line['train_loss']:.3f}, {_describe(line)} ({seconds:.0f} s)"
        )
        if line["epoch"] > line["kept_epoch"]:
            advice = "; try a lower backbone_lr, or flip=false if mirror images are other classes"
            _log.warning(
                f"that is below epoch 0's {line['frozen_top1']:.1f}%, so epoch 0 stays saved{advice}"
            )

    def _finish(self, lines: list[Metrics]) -> list[Metrics]:
        if self.is_main:
            self.folder.publish(self.model, self.model.state_dict(), lines, self.first)
            self.folder.finish()
            _log.info(f"saved epoch {lines[-1]['epoch']} in {self.folder.path}: {_describe(lines[-1])}")
            _log.info(f"next: fgvc-layers predict {shlex.quote(str(self.folder.path))} PHOTO_OR_FOLDER")
        self.machine.state.wait_for_everyone()
        return lines


def _has_collapsed(line: Metrics) -> bool:
    """Whether top-1 is more than a standard error below epoch 0's. Picking the best epoch would inflate it."""
    before = line["frozen_top1"]
    return before is not None and line["val_top1"] < before - math.sqrt(
        before * (100 - before) / line["val_groups"]
    )


def _describe(line: Metrics) -> str:
    if "val_groups" not in line:
        return "not validated" if line["val_top1"] is None else f"held-out top-1 {line['val_top1']:.1f}%"
    top1, mean = (
        with_interval(line[key], *line[f"{key}_interval"]) for key in ("val_top1", "val_mean_per_class")
    )
    return f"held-out top-1 {top1}, mean per class {mean}, on {line['val_photos']} photos in {line['val_groups']} groups"


@contextmanager
def _frozen(module: nn.Module) -> Iterator[None]:
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    module.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
