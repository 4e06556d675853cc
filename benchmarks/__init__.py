"""Long runs that rebuild the figures in docs/. `python -m benchmarks --help` lists them."""
