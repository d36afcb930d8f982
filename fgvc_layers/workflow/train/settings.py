"""From a user's settings to a model and its recipe."""

import json
import re
from inspect import signature
from typing import Any

import torch

from fgvc_layers.layers.checks import check_choice
from fgvc_layers.models import METHODS, Backbone, Classifier
from fgvc_layers.models.registry import PREPROCESSING, fit_positions, method_of, restore_config
from fgvc_layers.models.saving import check_rebuilds, rebuild
from fgvc_layers.training import Recipe, TrainStep
from fgvc_layers.training.recipes import DEFAULT_SETTINGS, RECIPE_FIELDS, loss_option_names, recipe_from
from fgvc_layers.workflow.data.loaders import derive_seed

# The most accurate models that a laptop trains in minutes; docs/accuracy.md has the figures.
TWO_LOOKS, ONE_LOOK = "focus", "plain"
_DEFAULT_MODEL = {"backbone": "vit_small_patch14_reg4_dinov2.lvd142m", "img_size": 224, "drop_path_rate": 0.0}
# What a run records beside its recipe and its factory's arguments.
_FACTS = ("method", "seed", "precision", "processes", "classes", "photos", "stops_early", "preprocessing")
_AUGMENTATIONS = ("flip", "min_crop_area", "trivial_augment")

Values = dict[str, Any]


def recipe_owners() -> dict[str, str]:
    """The method that registered each named recipe."""
    return {name: owner for owner, m in reversed(METHODS.items()) for name in m.recipes if name != "default"}


def _flat(recipe: Recipe) -> Values:
    return {key: getattr(recipe, key) for key in sorted(RECIPE_FIELDS)} | dict(recipe.loss_options)


class Settings:
    """What a run is to be: the user's settings, then the recipe, then the defaults.

    Args:
        given: Fields of `Recipe`, mixed with arguments of the method's factory.
        start: A model to go on from, which fixes the method.
        recorded: The settings of the run to resume, which stand in for the defaults.
    """

    def __init__(
        self, method: str | None, recipe: str, given: Values, start: Classifier | None, recorded: Values
    ) -> None:
        owners = recipe_owners()
        check_choice("recipe", recipe, ("default", *sorted(owners)))
        fixed = recorded["method"] if recorded else method_of(start) if start else None
        if fixed and method not in (None, fixed):
            raise ValueError(f"the run's method was {fixed!r}, now {method!r}; leave it out, or start afresh")
        self.is_open = not (fixed or method or recipe in owners)  # the photos may yet choose one look
        self.method = fixed or method or owners.get(recipe, TWO_LOOKS)
        check_choice("method", self.method, tuple(METHODS))
        self.start, self.recorded, registered = start, recorded, METHODS[self.method]

        defaults = dict(registered.loss_options)
        if recipe == "default":
            defaults |= {**_DEFAULT_MODEL, **DEFAULT_SETTINGS, **registered.recipes.get("default", {})}
            augments = any(given.get(name, "auto") not in ("auto", 0) for name in _AUGMENTATIONS)
            if augments or not given.get("pretrained_backbone", True):
                defaults["tune"] = "all"  # cached tokens would not serve
        else:  # another method's recipe lends only its training
            lent = {k: v for k, v in METHODS[owners[recipe]].recipes[recipe].items() if k in RECIPE_FIELDS}
            given = {**registered.recipes.get(recipe, lent), **given}
        if recorded:
            # Older runs recorded every method's loss options. A newer field's default changes nothing.
            unused = loss_option_names() - registered.loss_options.keys()
            saved = registered.upgrade(registered.loss_options | _flat(recipe_from(recorded)) | recorded)
            self.recorded = {key: value for key, value in saved.items() if key not in unused}
            defaults = {key: value for key, value in self.recorded.items() if key not in _FACTS}
            given = {key: value for key, value in given.items() if value != "auto"}
        self.given, self.recipe = given, recipe_from(defaults | given)
        chosen, of_recipe = given if start else defaults | given, _flat(self.recipe)
        self.model_args = {key: value for key, value in chosen.items() if key not in of_recipe}

    def build(self, num_classes: int, seed: int) -> tuple[Classifier, Recipe]:
        """The model, whose classifiers may yet be for other classes, and the recipe as resolved for it."""
        if "num_classes" in self.given:
            raise ValueError("num_classes is no setting; the data decides it")
        torch.manual_seed(derive_seed(seed, "weights"))
        factory, args = METHODS[self.method].factory, self.model_args | {"num_classes": num_classes}
        args |= {"pretrained_backbone": False} if self.recorded else {}  # the checkpoint has the weights
        try:
            model = factory(**args) if self.start is None else self._changed(self.start)
        except TypeError as error:
            if not (unknown := re.search(r"unexpected keyword argument ('\w+')", str(error))):
                raise
            names = RECIPE_FIELDS.union(signature(factory).parameters, signature(Backbone).parameters)
            known = ", ".join(sorted(names - {"num_classes", "pooled", "options", "backbone_options"}))
            raise ValueError(f"{self.method} has no setting {unknown[1]}; it has {known}") from error
        restore_config(model, self.recorded.get("preprocessing", {}))  # it may not be the architecture's
        model.pretrained_cfg.update(crop_pct=self.recipe.crop_pct, crop_mode=self.recipe.crop_mode)
        # What would otherwise fail only after the features have been taken.
        check_rebuilds(model)
        TrainStep(model, torch.optim.SGD(model.parameters()), **self.recipe.loss_options)
        if self.recipe.epochs and (size := self.recipe.batch_size) < model.min_batch_size:
            raise ValueError(f"{self.method} needs a batch of {model.min_batch_size} or more, got {size}")
        return model, self.recipe.resolved_for(model)

    def _changed(self, start: Classifier) -> Classifier:
        """`start`, or its weights in a model with other arguments, such as another image size."""
        if not self.model_args:
            return start
        advice = "leave out the settings that the earlier model has fixed"
        changes, before = self.model_args | {"pretrained_backbone": False}, start.factory_args["backbone"]
        if (now := changes.pop("backbone", before)) not in (before, before.partition(".")[0]):
            raise ValueError(f"the backbone was {before!r}, now {now!r}; {advice}")
        model = rebuild(start, **changes)
        if model.factory_args == start.factory_args:
            return start
        try:
            model.load_state_dict(fit_positions(start.state_dict(), model, start.input_size))
        except RuntimeError as error:
            raise ValueError(f"the earlier model's weights do not fit {self.model_args}; {advice}") from error
        restore_config(model, start.pretrained_cfg)
        return model

    def record(self, model: Classifier, recipe: Recipe, **facts: Any) -> Values:
        """What `run.json` keeps. A resumed run must agree with it."""
        pretrained = (self.recorded | self.model_args).get("pretrained_backbone", True)
        record = {"method": self.method, **model.factory_args, "pretrained_backbone": pretrained}
        record = json.loads(json.dumps(record | _flat(recipe) | facts))
        if self.recorded.get("backbone") == record["backbone"].partition(".")[0]:
            record["backbone"] = self.recorded["backbone"]  # a `local-dir:` or `hf-hub:` one has no tag
        differences = [
            "the photos or labels differ" if key == "photos" else f"{key} was {old!r}, now {record[key]!r}"
            for key, old in self.recorded.items()
            if record.get(key, old) != old
        ]
        if differences:
            raise ValueError(f"cannot resume with other settings: {'; '.join(sorted(differences))}")
        return record | {"preprocessing": {key: model.pretrained_cfg[key] for key in PREPROCESSING}}
