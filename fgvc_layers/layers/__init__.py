"""One file a layer: its checks, its arithmetic and its module."""

from fgvc_layers.layers.covariance_pool import CovariancePool
from fgvc_layers.layers.ffa import FFA, FeatureFocusingAggregation
from fgvc_layers.layers.focus_crop import FocusCrop
from fgvc_layers.layers.gem_pool import GeMPool
from fgvc_layers.layers.hsfa import HSFA, HierarchicalStageAggregation
from fgvc_layers.layers.jigsaw_shuffle import JigsawShuffle
from fgvc_layers.layers.stage_head import PMGStageHead
