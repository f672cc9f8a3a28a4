"""Finding the accumulations in a program, and moving them to float32."""
