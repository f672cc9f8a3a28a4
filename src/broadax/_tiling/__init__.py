"""`fast`: finding a broadcast that is only reduced, and running it in tiles."""
