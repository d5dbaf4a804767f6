"""Summaries of periodic maps: spectra, pixel PDFs and morphology."""
