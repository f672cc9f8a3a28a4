"""Tracing the loops of a schedule. Nothing here decides what is tiled, or how."""
