"""The whole job, from a folder of photos to a shipped model. Needs the `[train]` extra."""

from fgvc_layers.workflow.demonstration import demo
from fgvc_layers.workflow.evaluation import Evaluation, evaluate
from fgvc_layers.workflow.explanation import Explanation, explain
from fgvc_layers.workflow.exporting import export
from fgvc_layers.workflow.layouts import read_dataset
from fgvc_layers.workflow.photos import open_photo
from fgvc_layers.workflow.prediction import Prediction, predict
from fgvc_layers.workflow.trainer import train

__all__ = [
    "Evaluation",
    "Explanation",
    "Prediction",
    "demo",
    "evaluate",
    "explain",
    "export",
    "open_photo",
    "predict",
    "read_dataset",
    "train",
]
