"""Finds which positions of each array can be nonzero, and which can reach a result."""
