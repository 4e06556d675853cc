"""A design, as frozen pieces."""
