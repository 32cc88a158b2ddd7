"""Run-time sizes as PyTorch and its users see them."""
