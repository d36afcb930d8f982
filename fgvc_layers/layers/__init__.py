"""The four layers, each usable alone in any model."""

from fgvc_layers.layers.ffa import FFA, FeatureFocusingAggregation
from fgvc_layers.layers.hsfa import HSFA, HierarchicalStageAggregation
from fgvc_layers.layers.jigsaw_shuffle import JigsawShuffle
from fgvc_layers.layers.stage_head import PMGStageHead

__all__ = [
    "FFA",
    "HSFA",
    "FeatureFocusingAggregation",
    "HierarchicalStageAggregation",
    "JigsawShuffle",
    "PMGStageHead",
]
