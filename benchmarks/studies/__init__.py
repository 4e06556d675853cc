"""Generators of studies with a known effect."""
