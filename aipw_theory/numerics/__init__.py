"""Confidence intervals, Gaussian integrals with a controlled error, and searches."""
