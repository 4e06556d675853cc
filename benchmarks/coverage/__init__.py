"""Intervals, verdicts and data checks, on simulated and real tables."""
