"""A floor on the time that a compiled program would take on an H100. It is an estimate.

Each kernel takes as long as the largest of its matmul work, its memory traffic, its arithmetic and
its launch. Caches, occupancy, the passes of a sort, solvers and communication are not counted.
"""

import math
from typing import NamedTuple

from broadax._hlo import executed, parsed, products_in

BYTES_PER_S = 3e12
FLOPS_PER_S = {16: 8e14, 32: 4e14}
"""Somewhat under the data sheet, for bfloat16 and for TF32."""
OPERATIONS_PER_S = 3e13
"""132 cores with 128 float32 units each, at about 1.75 GHz. A multiply-add counts as one."""
LAUNCH_S, WAIT_S = 2e-6, 1e-5

_NO_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id"),
    *("replica-id", "after-all", "opt-barrier", "while", "conditional", "call", "async"),
}
_MOVES = _NO_KERNEL | {
    *("broadcast", "reshape", "transpose", "copy", "slice", "dynamic-slice", "concatenate", "pad"),
    *("dynamic-update-slice", "iota", "real", "imag", "complex", "bitcast-convert", "dot"),
    *("negate", "abs", "custom-call"),
}
_COSTLY = {"exponential", "log", "rsqrt", "sqrt", "divide", "tanh", "logistic"}
"""These use a core's 16 special function units, and so count eight times."""
_FUNCTIONS = {
    "power",
    "sine",
    "cosine",
    "tan",
    "atan2",
    "erf",
    "log-plus-one",
    "exponential-minus-one",
}


class Floor(NamedTuple):
    seconds: float
    flops: float
    nbytes: float
    operations: float
    kernels: float
    waits: float
    """How often the host waits for the device: at a conditional, or a loop of unknown length."""


def _nbytes(x):
    return sum(array.nbytes for array in x.results)


def _read(value, body):
    """All of it, unless each of its readers takes a slice or updates it in place."""
    total = 0
    for x in (x for x in body if any(each is value for each in x.operands)):
        is_first = x.operands[0] is value
        if x.code == "bitcast":
            total += _read(x, body)
        elif not (is_first and x.code == "dynamic-update-slice"):
            is_part = is_first and x.code in ("slice", "dynamic-slice", "gather")
            total += _nbytes(x if is_part else value)
    return min(total, _nbytes(value))


def _written(x):
    if x.code in ("tuple", "bitcast"):
        return sum(map(_written, x.operands))
    return _nbytes(x.operands[1] if x.code == "dynamic-update-slice" else x)


def _traffic(x):
    if x.code == "fusion":
        (body,) = x.callees
        return sum(_read(y, body) for y in body if y.code == "parameter") + _written(body[-1])
    results = x.results[:1] if "cublas" in x.attributes else x.results  # not its workspace
    return sum(array.nbytes for array in results) + sum(map(_nbytes, x.operands))


def _is_free(x):
    """An addition that is fused with its product, or putting two words into a pair of registers."""
    if x.code in ("add", "subtract"):
        return any(each.code == "multiply" for each in x.operands)
    is_wide = any(array.bits == 64 for each in (x, *x.operands) for array in each.results)
    return is_wide and x.code in ("convert", "or", "shift-left", "shift-right-logical")


def _operations(x):
    if x.code == "fusion":
        return sum(map(_operations, x.callees[0]))
    if x.code in _MOVES or not x.results or _is_free(x):
        return 0
    if x.code in ("reduce", "reduce-window", "sort"):
        return x.operands[0].results[0].size * sum(map(_operations, x.callees[0]))
    array = (x.operands[-1] if x.code == "scatter" else x).results[0]
    return array.size * (8 if x.code in _COSTLY else 24 if x.code in _FUNCTIONS else 1)


def _of_one(x):
    if x.code in _NO_KERNEL or x.code.endswith("-done"):
        waits = x.code == "conditional" or x.trips is None
        return Floor(WAIT_S * waits, 0, 0, 0, 0, waits)
    products = [(2 * n, each.operands[0].results[0].bits) for each, n in products_in(x)]
    matmuls = sum(flops / FLOPS_PER_S[16 if bits <= 16 else 32] for flops, bits in products)
    nbytes, operations = _traffic(x), _operations(x)
    seconds = max(matmuls, nbytes / BYTES_PER_S, operations / OPERATIONS_PER_S, LAUNCH_S)
    return Floor(seconds, sum(flops for flops, _ in products), nbytes, operations, 1, 0)


def kernels_of(program):
    """Each instruction with its floor, over all its runs. A loop of unknown length runs once."""
    runs = executed(parsed(program.as_text()), lambda x: _of_one(x).seconds)
    runs = ((x, 1 if math.isnan(times) else times) for x, times in runs)
    return [(x, Floor(*(times * amount for amount in _of_one(x)))) for x, times in runs]


def floor_of(program):
    return Floor(*map(sum, zip(*(floor for _, floor in kernels_of(program)), strict=True)))
