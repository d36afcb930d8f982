"""A training run: its settings, its loop and its checkpoints."""
