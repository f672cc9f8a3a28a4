"""Rewrites of a jaxpr, which turn what cannot be tiled into what can."""
