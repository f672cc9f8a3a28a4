"""Finding the broadcasts in a program, and reporting the suspect ones.

`survey` gives each value an `Origin`, and lists each broadcast as a `Sighting`. The `rules` turn
some of those into a `Note`, and `findings` places it on the user's line. `audit` does this once,
for a traced function; `watch` and `live` do it for each operation as it runs.

docs/contributing.md follows one example through these steps.
"""
