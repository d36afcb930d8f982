"""One file a layer: its checks, its arithmetic and its module."""
