"""Run-time sizes in PyTorch code: how PyTorch and its users see them, and the layouts of results that have them."""
