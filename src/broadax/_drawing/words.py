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


def memory(nbytes: int) -> str:
    """To two or three digits."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    value = nbytes / 1024**power
    return f"{value:.{int(power > 0 and value < 9.95)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def operations(flops: int) -> str:
    """To two or three digits."""
    power = min((len(str(flops)) - 1) // 3, 5)
    value = flops / 1000**power
    return f"{value:.{int(power > 0 and value < 9.95)}f} {('', *'kMGTP')[power]}FLOP"


def percent(fraction: float) -> str:
    """To two or three digits. Beyond a hundred times, a factor reads better."""
    if not math.isfinite(fraction):
        return str(fraction)
    if fraction >= 100:
        return f"{fraction:.2g}x"
    value = 100 * fraction
    return f"{value:.0f}%" if value >= 99.95 else f"{value:.{3 if value >= 1 else 2}g}%"
