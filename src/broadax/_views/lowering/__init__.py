"""How each platform reads a layout, and adds the reads back."""
