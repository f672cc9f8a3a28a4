"""Facts about a jaxpr: which arrays need never be stored, and what tiles must respect."""
