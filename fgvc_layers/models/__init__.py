"""The methods, and what it takes to write another. Importing this registers them with timm."""

from fgvc_layers.models.backbone import Backbone
from fgvc_layers.models.classifier import Classifier
from fgvc_layers.models.focus import Focus, focus
from fgvc_layers.models.official import from_official_pmg
from fgvc_layers.models.plain import Plain, plain
from fgvc_layers.models.pmg import PMG, pmg
from fgvc_layers.models.registry import METHODS, register
from fgvc_layers.models.saving import load, save
from fgvc_layers.models.transifc import TransIFC, transifc, transifc_plus
