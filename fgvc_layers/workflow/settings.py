"""From a user's settings to a model and its recipe."""

import json
from dataclasses import fields, replace
from inspect import signature
from typing import Any

import torch

from fgvc_layers.functional.checks import check_choice
from fgvc_layers.models import FACTORIES, Classifier, transifc
from fgvc_layers.training import PAPER_RECIPES, Recipe, default_recipe
from fgvc_layers.workflow.batches import derive_seed

_RECIPE_FIELDS = {field.name for field in fields(Recipe)}
_LITERAL_TRANSIFC = {"similarity": "l2", "reduce": "flatten", "last_average": False, "branch_norm": False}


class Settings:
    """Checked before any photo is read. `given` mixes fields of `Recipe` with arguments of the factory."""

    def __init__(self, method: str, recipe: str, given: dict[str, Any]) -> None:
        check_choice("recipe", recipe, ("default", *PAPER_RECIPES))
        base = PAPER_RECIPES.get(recipe, default_recipe(method))
        is_transifc = method.startswith("transifc")
        arguments = signature(transifc if is_transifc else FACTORIES[method]).parameters.keys() - {
            "num_classes"
        }
        if unknown := sorted(given.keys() - _RECIPE_FIELDS - arguments):
            known = ", ".join(sorted(_RECIPE_FIELDS | arguments))
            raise ValueError(f"{method} has no setting {unknown[0]!r}; it has {known}")
        self.method = method
        self.recipe = replace(base, **{key: given[key] for key in given.keys() & _RECIPE_FIELDS})
        self.model_args = {
            **(_LITERAL_TRANSIFC if is_transifc and recipe == "transifc_paper" else {}),
            **{key: given[key] for key in given.keys() & arguments},
        }
        open_to_us = arguments | (_RECIPE_FIELDS if recipe == "default" else set())
        chosen = given | self.model_args
        self._left_to_us = {key for key in open_to_us if chosen.get(key, "auto") == "auto"}

    def build(
        self, classes: list[str], seed: int, recorded: dict[str, Any] | None = None
    ) -> tuple[Classifier, Recipe]:
        """The model and its recipe. A run keeps the defaults that it `recorded`, whatever ours become."""
        kept = {key: value for key, value in (recorded or {}).items() if key in self._left_to_us}
        kept_fields = {key: kept.pop(key) for key in kept.keys() & _RECIPE_FIELDS}
        model = self._make_model(len(classes), seed, self.model_args)
        if recorded and self._only_defaults_differ(model, recorded):
            model = self._make_model(len(classes), seed, self.model_args | kept)
        recipe = replace(self.recipe, **kept_fields).resolved_for(model)
        model.pretrained_cfg.update(label_names=classes, crop_pct=recipe.crop_pct, crop_mode=recipe.crop_mode)
        return model, recipe

    def _make_model(self, num_classes: int, seed: int, arguments: dict[str, Any]) -> Classifier:
        torch.manual_seed(derive_seed(seed, "weights"))
        return FACTORIES[self.method](num_classes=num_classes, **arguments)

    def _only_defaults_differ(self, model: Classifier, recorded: dict[str, Any]) -> bool:
        """Whether `model` is not the recorded one, though nothing that the user chose has changed."""
        now = json.loads(json.dumps({"method": self.method, **model.factory_args}))
        differing = {key for key in now.keys() - {"pretrained_backbone"} if recorded.get(key) != now[key]}
        return bool(differing) and differing <= self._left_to_us
