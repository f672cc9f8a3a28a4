"""Benchmarks. Run one from the top of the checkout, as in `python -m benchmarks.sums`."""
