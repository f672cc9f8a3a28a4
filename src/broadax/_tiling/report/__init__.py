"""Telling the user what has become of each large array, and why."""
