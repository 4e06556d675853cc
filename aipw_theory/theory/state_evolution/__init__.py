"""The existence threshold and the state evolution of propensity fits."""
