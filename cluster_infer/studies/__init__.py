"""Experiments that run a whole job, from a suite to scores."""
