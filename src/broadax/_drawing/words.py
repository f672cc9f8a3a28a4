"""Places in the user's code, and numbers, as a report words them."""

import linecache
from pathlib import PurePath


def source_line(filename: str, lineno: int) -> str:
    return linecache.getline(filename, lineno).strip()


def place(filename: str, lineno: int) -> str:
    return f"{PurePath(filename).name}:{lineno}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
