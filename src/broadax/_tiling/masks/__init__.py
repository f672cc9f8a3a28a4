"""Proving that parts of an array add nothing, so that no tile computes them."""
