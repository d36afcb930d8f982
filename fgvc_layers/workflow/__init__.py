"""The whole job, from a folder of photos to a shipped model. Needs the `[train]` extra."""

from fgvc_layers.workflow.data.images import open_photo
from fgvc_layers.workflow.demo import demo
from fgvc_layers.workflow.embed import embed
from fgvc_layers.workflow.evaluate import Evaluation, evaluate
from fgvc_layers.workflow.explain import Explanation, explain
from fgvc_layers.workflow.export import export
from fgvc_layers.workflow.predict import Prediction, predict, predict_each
from fgvc_layers.workflow.train.run import train
