"""Neighbourhoods, training sizes, stability bounds and estimation for dependent units."""
