"""The lowest layer: shapes, strides, layouts and plans, all on plain integers."""
