"""Timings, beside DoubleML and the last release."""
