"""All that is tuned for XLA:CPU: plans for sums, and the loops that carry out sums and windows."""
