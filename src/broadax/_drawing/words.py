"""Places in the user's code, and numbers, as a report words them."""

import linecache
import math
from pathlib import PurePath


def source_line(filename: str, lineno: int) -> str:
    return linecache.getline(filename, lineno).strip()


def place(filename: str, lineno: int) -> str:
    return f"{PurePath(filename).name}:{lineno}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def percent(fraction: float) -> str:
    """To two or three digits. Beyond a hundred times, a factor reads better."""
    if not math.isfinite(fraction):
        return str(fraction)
    if fraction >= 100:
        return f"{fraction:.2g}x"
    value = 100 * fraction
    return f"{value:.0f}%" if value >= 99.95 else f"{value:.{3 if value >= 1 else 2}g}%"
