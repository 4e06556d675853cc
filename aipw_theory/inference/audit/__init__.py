"""A second opinion on a fitted DoubleML model."""
