"""Tracing, reading and editing jaxprs. Besides `_compat`, only this leans on JAX's internals."""
