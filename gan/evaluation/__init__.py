"""Judging generated maps against real ones."""
