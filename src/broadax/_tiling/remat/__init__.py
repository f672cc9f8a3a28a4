"""Rematerialisation: a large array is computed again, and not passed across a boundary."""
