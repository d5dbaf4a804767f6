"""Flax networks for periodic maps."""
