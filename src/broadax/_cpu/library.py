"""What XLA:CPU's kernel library holds while it runs. XLA's memory analysis does not count that."""

import re
from collections.abc import Iterator
from math import prod

from .._compat import LIBRARY_STREAMS

_KERNEL = re.compile(r"kind=kCustom, calls=(%[\w.-]+)")
_COMPUTATION = re.compile(r"^(%[\w.-]+) \(.*?^}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(%\S+) = [a-z]+(\d+)\[([\d,]*)]\S* ([\w-]+)\(([^)]*)", re.MULTILINE)
_MATMULS = "dot", "convolution"


def largest_hidden(hlo: str) -> int:
    """The bytes of the largest array that one of its kernels may hold, in a compiled program."""
    kernels = set(_KERNEL.findall(hlo))
    bodies = (found[0] for found in _COMPUTATION.finditer(hlo) if found[1] in kernels)
    return max((nbytes for body in bodies for nbytes in _held_in(body)), default=0)


def _held_in(kernel: str) -> Iterator[int]:
    """What it computes for a matmul. An old one also holds its result, and a stretched sum."""
    steps = _INSTRUCTION.findall(kernel)
    multiplied = {
        x for *_, kind, operands in steps if kind in _MATMULS for x in operands.split(", ")
    }
    summed: set[str] = set()
    for name, bits, shape, kind, operands in steps:
        follows_a_sum = not summed.isdisjoint(operands.split(", "))
        summed.update([name] if kind == "reduce" or follows_a_sum else ())
        is_written = kind in _MATMULS or (kind == "broadcast" and follows_a_sum)
        if kind != "parameter" and (name in multiplied or (is_written and not LIBRARY_STREAMS)):
            yield int(bits) // 8 * prod(map(int, re.findall(r"\d+", shape)))
