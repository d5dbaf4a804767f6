"""Suites of simulated haloes, and their sources."""
