"""`measure`: how far a program is from its float32 self, and which accumulations are to blame."""
