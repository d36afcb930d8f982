"""TransIFC and PMG for fine-grained visual classification, as layers and as timm models."""

from fgvc_layers import functional
from fgvc_layers.layers import (
    FFA,
    HSFA,
    FeatureFocusingAggregation,
    HierarchicalStageAggregation,
    JigsawShuffle,
    PMGStageHead,
)
from fgvc_layers.models import from_official_pmg, load, plain, pmg, save, transifc, transifc_plus
from fgvc_layers.training import MAPLoss, PredictStep, TrainStep, progressive_step

__version__ = "0.3.0"

__all__ = [
    "FFA",
    "HSFA",
    "FeatureFocusingAggregation",
    "HierarchicalStageAggregation",
    "JigsawShuffle",
    "MAPLoss",
    "PMGStageHead",
    "PredictStep",
    "TrainStep",
    "from_official_pmg",
    "functional",
    "load",
    "plain",
    "pmg",
    "progressive_step",
    "save",
    "transifc",
    "transifc_plus",
]
