"""Multifield cosmological maps."""
