"""TransIFC and PMG for fine-grained visual classification, as layers and as timm models."""

from fgvc_layers import functional
from fgvc_layers.layers.covariance_pool import CovariancePool
from fgvc_layers.layers.ffa import FFA, FeatureFocusingAggregation
from fgvc_layers.layers.focus_crop import FocusCrop
from fgvc_layers.layers.gem_pool import GeMPool
from fgvc_layers.layers.hsfa import HSFA, HierarchicalStageAggregation
from fgvc_layers.layers.jigsaw_shuffle import JigsawShuffle
from fgvc_layers.layers.stage_head import PMGStageHead
from fgvc_layers.models import (
    Backbone,
    Classifier,
    focus,
    from_official_pmg,
    load,
    plain,
    pmg,
    register,
    save,
    transifc,
    transifc_plus,
)
from fgvc_layers.training import MAPLoss, PredictStep, TrainStep, progressive_step

__version__ = "0.8.0"

__all__ = [
    "FFA",
    "HSFA",
    "Backbone",
    "Classifier",
    "CovariancePool",
    "FeatureFocusingAggregation",
    "FocusCrop",
    "GeMPool",
    "HierarchicalStageAggregation",
    "JigsawShuffle",
    "MAPLoss",
    "PMGStageHead",
    "PredictStep",
    "TrainStep",
    "focus",
    "from_official_pmg",
    "functional",
    "load",
    "plain",
    "pmg",
    "progressive_step",
    "register",
    "save",
    "transifc",
    "transifc_plus",
]
