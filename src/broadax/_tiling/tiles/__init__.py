"""One tile: where it lies, what it holds, and running a job on it."""
