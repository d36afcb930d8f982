"""TransIFC and PMG for fine-grained visual classification, as layers and as timm models."""

from fgvc_layers import functional
from fgvc_layers.layers import (
    FFA,
    HSFA,
    CovariancePool,
    FeatureFocusingAggregation,
    FocusCrop,
    GeMPool,
    HierarchicalStageAggregation,
    JigsawShuffle,
    PMGStageHead,
)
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

__version__ = "0.5.0"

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
