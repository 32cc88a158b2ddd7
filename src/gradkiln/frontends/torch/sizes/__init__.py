"""The layouts of arguments and results that have run-time sizes."""
