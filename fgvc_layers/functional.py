"""The layers' computations, as functions without state or randomness."""

from fgvc_layers.layers.ffa import Selection, discrimination_scores, select_tokens
from fgvc_layers.layers.jigsaw_shuffle import jigsaw

__all__ = ["Selection", "discrimination_scores", "jigsaw", "select_tokens"]
