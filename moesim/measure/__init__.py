"""Times real hardware with PyTorch."""
