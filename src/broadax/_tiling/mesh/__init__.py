"""Tiles on a mesh: each device runs the nests on its own shards."""
