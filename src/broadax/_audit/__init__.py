"""Finding the broadcasts in a program, and reporting the suspect ones."""
