"""What XLA:CPU's kernel library holds while it runs. XLA's memory analysis does not count that."""

import re
from math import prod

from .._compat import LIBRARY_STREAMS

_KERNEL = re.compile(r"kind=kCustom, calls=(%[\w.-]+)")
_COMPUTATION = re.compile(r"^(%[\w.-]+) \(.*?^}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(%\S+) = [a-z]+(\d+)\[([\d,]*)]\S* ([\w-]+)\(", re.MULTILINE)
_MATMUL = re.compile(r" (?:dot|convolution)\(([^)]*)\)")


def largest_hidden(hlo: str) -> int:
    """The bytes of the largest array that one of its kernels may hold, in a compiled program.

    Where it streams, it holds only what it has computed for a matmul or a convolution.
    """
    kernels, sizes = set(_KERNEL.findall(hlo)), [0]
    for body in (found[0] for found in _COMPUTATION.finditer(hlo) if found[1] in kernels):
        multiplied = {name for names in _MATMUL.findall(body) for name in names.split(", ")}
        for name, bits, shape, kind in _INSTRUCTION.findall(body):
            if kind != "parameter" and (name in multiplied or not LIBRARY_STREAMS):
                sizes.append(int(bits) // 8 * prod(map(int, re.findall(r"\d+", shape))))
    return max(sizes)
