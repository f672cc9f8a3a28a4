"""The top layer: transforms that read or rewrite whole programs."""
