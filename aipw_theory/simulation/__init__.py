"""Monte Carlo simulation: drawing data from a design, running replicates and summarising them."""
