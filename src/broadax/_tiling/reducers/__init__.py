"""Reducers: how the tiles' shares of a result are merged."""
