"""The array layer: the broadcast and sum primitives, and the functions built on them."""
