"""Training and prediction steps, the loss and the recipes. Nothing here reads a file."""

from fgvc_layers.training.loss import MAPLoss
from fgvc_layers.training.progressive import progressive_step
from fgvc_layers.training.recipes import PAPER_RECIPES, Recipe, default_recipe
from fgvc_layers.training.steps import PredictStep, TrainStep

__all__ = [
    "PAPER_RECIPES",
    "MAPLoss",
    "PredictStep",
    "Recipe",
    "TrainStep",
    "default_recipe",
    "progressive_step",
]
