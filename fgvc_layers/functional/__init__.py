"""The layers' computations, as functions without state or randomness."""

from fgvc_layers.functional.selection import Selection, select_tokens
from fgvc_layers.functional.similarity import discrimination_scores
from fgvc_layers.functional.tiles import jigsaw

__all__ = ["Selection", "discrimination_scores", "jigsaw", "select_tokens"]
