"""The estimator on arrays, and its standard errors."""
