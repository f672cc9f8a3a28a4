"""The view layer: strided views of arrays."""
