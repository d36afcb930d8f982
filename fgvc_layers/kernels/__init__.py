"""Triton kernels, imported on first use. Each launcher has a PyTorch form of its name in `functional`."""
