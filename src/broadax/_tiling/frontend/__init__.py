"""Where JAX meets the compiler: `fast`, `plan`, and the primitive that holds a run."""
