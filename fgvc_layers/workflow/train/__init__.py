"""A training run: its settings, its loop and its checkpoints."""

from fgvc_layers.workflow.train.run import train

__all__ = ["train"]
