"""TransIFC and PMG for fine-grained visual classification, as layers and as timm models."""

from fgvc_layers import functional
from fgvc_layers.layers.covariance_pool import CovariancePool
from fgvc_layers.layers.ffa import FFA, FeatureFocusingAggregation
from fgvc_layers.layers.focus_crop import FocusCrop
from fgvc_layers.layers.gem_pool import GeMPool
from fgvc_layers.layers.hsfa import HSFA, HierarchicalStageAggregation
from fgvc_layers.layers.jigsaw_shuffle import JigsawShuffle
from fgvc_layers.layers.stage_head import PMGStageHead
from fgvc_layers.models import focus, from_official_pmg, load, plain, pmg, save, transifc, transifc_plus
from fgvc_layers.models.backbone import Backbone
from fgvc_layers.models.classifier import Classifier
from fgvc_layers.models.registry import register
from fgvc_layers.training import MAPLoss, PredictStep, TrainStep, progressive_step

__version__ = "0.8.1"

__all__ = ["FFA", "HSFA", "FeatureFocusingAggregation", "HierarchicalStageAggregation"]  # TransIFC's layers
__all__ += ["JigsawShuffle", "PMGStageHead"]  # PMG's
__all__ += ["CovariancePool", "FocusCrop", "GeMPool", "functional"]
__all__ += ["focus", "from_official_pmg", "load", "plain", "pmg", "save", "transifc", "transifc_plus"]
__all__ += ["Backbone", "Classifier", "register"]  # for a method of your own
__all__ += ["MAPLoss", "PredictStep", "TrainStep", "progressive_step"]
