"""Which pretrained models to use, where to find them, and how to load them on this machine."""
