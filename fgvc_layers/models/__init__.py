"""Both papers' models on any timm backbone. Importing this registers them with timm."""

from fgvc_layers.models.base import Classifier
from fgvc_layers.models.baseline import Plain, plain
from fgvc_layers.models.multi_granularity import PMG, pmg
from fgvc_layers.models.official import from_official_pmg
from fgvc_layers.models.registry import FACTORIES
from fgvc_layers.models.saving import load, save
from fgvc_layers.models.trans_ifc import TransIFC, transifc, transifc_plus

__all__ = [
    "FACTORIES",
    "PMG",
    "Classifier",
    "Plain",
    "TransIFC",
    "from_official_pmg",
    "load",
    "plain",
    "pmg",
    "save",
    "transifc",
    "transifc_plus",
]
