"""Choosing loops for each region, from shapes alone."""
