"""Drawing text and HTML. It knows nothing of what it draws."""
