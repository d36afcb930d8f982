"""Triton kernels, imported on first use. Each launcher has a PyTorch twin of its name in `functional`."""
