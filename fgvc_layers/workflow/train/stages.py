"""The stages of a run: the frozen fit, the epochs of fine-tuning, and the model that is saved."""

import math
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fgvc_layers.models import Classifier
from fgvc_layers.models.saving import UNKNOWN_FILE, WEIGHTS_FILE
from fgvc_layers.training import Recipe
from fgvc_layers.training.cosine_fit import ELEMENTS_AT_ONCE, calibrate
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.data.tables import write_table
from fgvc_layers.workflow.inference import class_names, feature_batches
from fgvc_layers.workflow.progress import log
from fgvc_layers.workflow.scores import accuracy, number_groups, with_interval
from fgvc_layers.workflow.train.folder import CHECKPOINT_FILE, FROZEN_FIT_FILE, Metrics, RunFolder
from fgvc_layers.workflow.train.frozen_fit import FrozenFit, scale_logits
from fgvc_layers.workflow.train.growing import Inheritance
from fgvc_layers.workflow.train.loop import Loop, Machine, require_finite
from fgvc_layers.workflow.train.token_cache import TokenCache

# A fit is so sure of its photos that they would teach the backbone nothing, so fine-tuning scales it down.
_SOFTENING = {"all": 0.4, "top": 0.2}
_SHARPENING = {"all": 1.5, "top": 1.2}  # what tuned logits then usually need; the validation photos refine it


@dataclass
class Stages:
    """Trains `model` into `folder`.

    Attributes:
        doubts_val: The validation photos came from the training split, so their labels are checked too.
        first: Epoch 0's line of metrics, if the run has one.
    """

    model: Classifier
    train: Fingerprints
    val: Fingerprints
    recipe: Recipe
    machine: Machine
    folder: RunFolder
    cache: TokenCache | None
    doubts_val: bool
    first: Metrics | None = None

    def fit_frozen(self, inherited: Inheritance) -> None:
        """Epoch 0, on the new photos and the inherited ones."""
        # Later epochs have no features of the inherited validation photos, and must be comparable.
        val = self.val if self.recipe.epochs else self.val + inherited.val[~inherited.val.among(self.val)]
        is_fitted = [label not in inherited.kept for label in self.train.labels]
        train = (self.train[is_fitted] if inherited.kept else self.train) + inherited.train
        fit = FrozenFit(self.model, train, self.recipe.balance)
        fit.install(inherited.share)
        if inherited.is_tuned and not inherited.kept:  # cross-validation on such photos is too sure
            self._calibrate(val)
        line = {"epoch": 0, "train_loss": self._review(fit, val, inherited.is_tuned), **self._score(val)}
        self.first = line | {"frozen_top1": line["val_top1"], "kept_epoch": 0}
        del fit  # with its copy of the features
        # An average knows more than these photos, so a later run must not fit it again from them.
        stored = train if inherited.share == 1 else train[:0]
        self.folder.write_fit(self.model, stored, val, inherited.is_tuned)

    def fine_tune(self, seed: int, resuming: bool) -> list[Metrics]:
        """Run the epochs that are left, save the model, and return the lines of its metrics."""
        model, folder, recipe, cache = self.model, self.folder, self.recipe, self.cache
        tensors, facts = folder.read(CHECKPOINT_FILE)
        if resuming and not facts:  # it has finished
            self._take_weights(WEIGHTS_FILE)
            return self._announce(folder.on_main(folder.metrics))
        self.first, lines = facts.get("start", self.first), facts.get("metrics", [])
        if self.first and not recipe.epochs and not facts:
            return self._finish([self.first])

        loop = Loop(model, self.train, recipe, seed, self.machine, cache)
        if facts and cache:  # from the weights that filled it before
            self._take_weights(FROZEN_FIT_FILE if folder.on_main(folder.recover_frozen_fit) else WEIGHTS_FILE)
            cache.fill()
        if facts:
            loop.restore(tensors, facts["scaler"])
            del tensors
        elif self.first:
            folder.write(FROZEN_FIT_FILE, model.state_dict())
            scale_logits(model, _SOFTENING[recipe.tune] if recipe.backbone_lr else 1)
            self._save_epoch(loop, lines, self.first)
        has_fallback = self.first is not None and folder.on_main(folder.recover_frozen_fit)
        taker, val = partial(self.machine.feature_taker, model), None
        take_val = take_last_val = taker(self.val, "validating", cache)
        if cache and cache.looks > 1:  # tuning moves the second crop, so the saved model must see the photos
            cache, take_last_val = None, taker(self.val, "validating")
        for epoch in range(len(lines) + 1, recipe.epochs + 1):
            began = time.perf_counter()
            loss, val = loop.train_epoch(epoch), take_val() if epoch < recipe.epochs else take_last_val()
            if epoch == recipe.epochs and model.classifiers():
                scale_logits(model, _SHARPENING[recipe.tune] if self.first and recipe.backbone_lr else 1)
                self._calibrate(val)
            line = {"epoch": epoch, "train_loss": loss, **self._score(val)}
            line["frozen_top1"] = self.first and self.first["val_top1"]
            line["kept_epoch"] = 0 if has_fallback and _has_collapsed(line) else epoch
            lines.append(line)
            self._save_epoch(loop, lines, line, f" ({time.perf_counter() - began:.0f} s)")
        if self.first and has_fallback and [self.first, *lines][-1].get("kept_epoch") == 0:
            self._take_weights(FROZEN_FIT_FILE)
            return self._finish([*lines, self.first])

        if model.classifiers():  # the features have changed, and `unknown` and `--init` need them afresh
            val = take_last_val() if val is None else val
            self.train = taker(self.train, "taking features", cache)()
            self._review(FrozenFit(model, self.train, recipe.balance), val, is_tuned=True)
            folder.write_fit(model, self.train, val, is_tuned=True)
        return self._finish(lines or [self.first])

    @torch.no_grad()
    def _logits(self, val: Fingerprints) -> Iterator[Tensor]:
        for logits in map(self.model.forward_head, feature_batches(self.model, val)):
            require_finite(logits.mean().item(), "model's output")  # the last update has no loss after it
            yield logits.float().cpu()

    def _calibrate(self, val: Fingerprints) -> None:
        if len(val := val[:: 1 + len(val) * self.model.num_classes // ELEMENTS_AT_ONCE]):
            logits, targets = torch.cat([*self._logits(val)]), val.targets(class_names(self.model))
            scale_logits(self.model, float(calibrate(logits[None], targets, self.recipe.balance)))

    def _score(self, val: Fingerprints) -> Metrics:
        if not len(val):
            return {"val_top1": None, "val_mean_per_class": None}
        targets, groups = val.targets(class_names(self.model)), number_groups(val)
        is_right = torch.cat([logits.argmax(1) for logits in self._logits(val)]) == targets
        line: Metrics = {"val_photos": len(val), "val_groups": len(groups.unique())}
        for name, classes in (("val_top1", None), ("val_mean_per_class", targets)):
            line[name], *line[f"{name}_interval"] = accuracy(is_right, groups, classes)
        return line

    def _review(self, fit: FrozenFit, val: Fingerprints, is_tuned: bool) -> float:
        loss, suspects = fit.review(val, is_tuned)
        if not self.first and self.folder.is_main:  # epoch 0's list is the better: no label is learned yet
            doubted = {*self.train.paths, *(self.val.paths if self.doubts_val else ())}
            rows, path = [row for row in suspects if row[0] in doubted], self.folder.path / "suspects.csv"
            write_table(path, ("path", "label", "predicted", "probability"), rows, overwrite=True)
            log.info(f"{len(rows)} doubtful label(s): {path}")
        return loss

    def _take_weights(self, name: str) -> None:
        self.model.eval().load_state_dict(self.folder.read(name)[0])
        self.model.unknown_check = self.folder.read(UNKNOWN_FILE)[0]

    def _save_epoch(self, loop: Loop, lines: list[Metrics], line: Metrics, took: str = "") -> None:
        (tensors, scaler), folder = loop.state(), self.folder
        folder.write(CHECKPOINT_FILE, tensors, scaler=scaler, metrics=lines, start=self.first)
        weights = self.model.state_dict() if line["kept_epoch"] else folder.read(FROZEN_FIT_FILE)[0]
        folder.on_main(folder.publish, self.model, weights, lines or [line], self.first)
        epoch = f"epoch {line['epoch']}/{self.recipe.epochs}"
        log.info(f"{epoch}: loss {line['train_loss']:.3f}, {_describe(line)}{took}")
        if not line["kept_epoch"] and 2 * line["epoch"] > self.recipe.epochs:  # an early dip is usual
            advice = "try a lower backbone_lr, or flip=false if a mirror image is another class"
            log.warning(f"that is below epoch 0's {line['frozen_top1']:.1f}%, which stays saved; {advice}")

    def _finish(self, lines: list[Metrics]) -> list[Metrics]:
        self.folder.on_main(self.folder.publish, self.model, self.model.state_dict(), lines, self.first)
        for name in (FROZEN_FIT_FILE, CHECKPOINT_FILE):  # the run is unfinished while it has a checkpoint
            self.folder.on_main((self.folder.path / name).unlink, True)
        return self._announce(lines)

    def _announce(self, lines: list[Metrics]) -> list[Metrics]:
        log.info(f"saved epoch {lines[-1]['epoch']} in {self.folder.path}: {_describe(lines[-1])}")
        log.info(f"next: fgvc-layers predict {shlex.quote(str(self.folder.path))} PHOTO_OR_FOLDER")
        return lines


def _has_collapsed(line: Metrics) -> bool:
    """Whether top-1 is over a standard error below epoch 0's. Picking the best epoch would inflate it."""
    if (before := line["frozen_top1"]) is None:
        return False
    return line["val_top1"] < before - math.sqrt(before * (100 - before) / line["val_groups"])


def _describe(line: Metrics) -> str:
    if "val_groups" not in line:  # no validation photos, or a line from format 1 or 2
        return "not validated" if line["val_top1"] is None else f"held-out top-1 {line['val_top1']:.1f}%"
    top1, mean = (with_interval(line[x], *line[f"{x}_interval"]) for x in ("val_top1", "val_mean_per_class"))
    count = f"{line['val_photos']} photos in {line['val_groups']} group(s)"
    return f"held-out top-1 {top1}, mean per class {mean}, on {count}"
