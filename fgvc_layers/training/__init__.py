"""Training and prediction steps, the loss, the recipes and the frozen fit. Nothing here reads a file."""

from fgvc_layers.training.loss import MAPLoss
from fgvc_layers.training.recipes import Recipe
from fgvc_layers.training.steps import PredictStep, TrainStep
from fgvc_layers.training.update import progressive_step
