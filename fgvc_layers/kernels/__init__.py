"""Triton kernels as custom operators. Each layer imports its own when it first needs it."""
