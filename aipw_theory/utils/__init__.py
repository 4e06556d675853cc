"""Validation, formatting, files and arrays."""
