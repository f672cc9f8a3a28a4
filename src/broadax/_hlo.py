"""Reading the text of a compiled program: its instructions, and the work of its matmuls."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

EACH_IN_TURN = "broadax_rounds"
"""The scope of a conditional whose branches all run equally often."""
STEPS = "broadax_steps_{}"
"""The scope of a loop whose length XLA is not told, with the number of steps to reckon with."""

_COMPUTATION = re.compile(r"^(ENTRY )?(%[\w.-]+) \(.*?\{$(.*?)^\}", re.M | re.S)
_LINE = re.compile(r"^\s*(?:ROOT )?(%[\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, (.*))?$", re.M)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%[\w.-]+")
_CALLEES = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")


class Array(NamedTuple):
    bits: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.bits // 8


class Instruction(NamedTuple):
    name: str
    code: str
    """Such as "dot" or "fusion"."""
    results: list[Array]
    operands: list[Instruction]
    attributes: str
    callees: list[list[Instruction]]
    """The body of a loop or a fusion, or the branches of a conditional. The last is the root."""

    def __repr__(self) -> str:
        return f"{self.name} = {self.code}"

    @property
    def trips(self) -> int | None:
        """How often it runs its callee, if XLA knows that."""
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return 1 if self.code != "while" else found and int(found[1])

    def scope(self, pattern: str, name: str) -> re.Match[str] | None:
        """Its innermost one, if that matches. A transform puts its own name around the first."""
        return re.search(rf'{pattern}\)*/{name}"', self.attributes)

    @property
    def steps(self) -> float:
        """`trips`, or else what its scope says, or else NaN."""
        told = self.scope(STEPS.format(r"([\d.]+)"), "while")
        return self.trips if self.trips is not None else float(told[1]) if told else np.nan


def parsed(text: str) -> list[Instruction]:
    """The instructions of the entry computation, in order."""
    computations: dict[str, list[Instruction]] = {}
    entry: list[Instruction] = []
    for is_entry, computation, body in _COMPUTATION.findall(text):
        made: dict[str, Instruction] = {}
        for name, types, code, operands, attributes in _LINE.findall(body):
            if code.endswith("-start"):  # its type also has its operands, which come first
                code, types = code.removesuffix("-start"), types.partition("), ")[2] or types
            results = [Array(int(bits or 8), _numbers(n)) for bits, n in _ARRAY.findall(types)]
            called = _NAME.findall(" ".join(_CALLEES.findall(attributes)))
            callees = [computations[x] for x in called if x in computations]
            read = [made[x] for x in _NAME.findall(operands) if x in made]
            made[name] = Instruction(name, code, results, read, attributes, callees)
        computations[computation] = list(made.values())
        entry = computations[computation] if is_entry else entry
    return entry


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"-?\d+", text)))


def executed(
    body: list[Instruction], weigh: Callable[[Instruction], float], times: float = 1
) -> Iterator[tuple[Instruction, float]]:
    """Each instruction that runs, with how often. A fusion is one instruction.

    Of a conditional, the branch that `weigh`s most runs. A loop of unknown length runs NaN times.
    """
    for x in body:
        yield x, times
        if x.code in ("while", "conditional", "call", "async"):
            inner = times * x.steps
            if x.code == "conditional" and x.scope(EACH_IN_TURN, "cond"):
                for callee in x.callees:
                    yield from executed(callee, weigh, inner / len(x.callees))
            elif branches := [list(executed(callee, weigh, inner)) for callee in x.callees]:
                yield from max(branches, key=lambda each: sum(weigh(y) * n for y, n in each))


def products_in(x: Instruction) -> Iterator[tuple[Instruction, int]]:
    """The matmuls and convolutions of one instruction, each with its multiply-adds."""
    summed = re.search(r'lhs_contracting_dim\w*"?[=:][{\[]([^}\]]*)', x.attributes)
    if x.code == "fusion":
        yield from (each for inner in x.callees[0] for each in products_in(inner))
    elif "dim_labels=" in x.attributes:
        yield x, _of_convolution(x)
    elif summed:
        left = x.operands[0].results[0].shape
        yield x, x.results[0].size * prod(left[axis] for axis in _numbers(summed[1]))


def _of_convolution(x: Instruction) -> int:
    """Padding and the holes of a dilation count for nothing."""
    arrays = [each.results[0] for each in (*x.operands[:2], x)]
    if "convBackwardInput" in x.attributes:  # cuDNN's calls are labelled as the forward pass is
        arrays.reverse()
    elif "convBackwardFilter" in x.attributes:
        arrays[1:] = arrays[:0:-1]
    labels = re.split("_|->", re.findall(r"dim_labels=([^,\s]+)", x.attributes)[0])
    image, kernel, result = (
        dict(zip(k, v.shape, strict=True)) for k, v in zip(labels, arrays, strict=True)
    )
    window = dict(
        re.findall(r"(\w+)=(\S+)", "".join(re.findall(r"window=\{(.*?)\}", x.attributes)))
    )
    total = result["b"] * result["f"] * kernel["i"]
    for axis in filter(str.isdigit, labels[0]):
        keys = "stride", "lhs_dilate", "rhs_dilate", "pad"
        stride, spread, gap, low = (
            _numbers(window[key].split("x")[int(axis)])[0] if key in window else int(key != "pad")
            for key in keys
        )
        starts = (tap * gap - low for tap in range(kernel[axis]))
        places = (start + stride * np.arange(result[axis]) for start in starts)
        total *= sum(
            int(np.sum((at >= 0) & (at % spread == 0) & (at // spread < image[axis])))
            for at in places
        )
    return total


def flops_in(body: list[Instruction]) -> int | None:
    """Two for each multiply-add. It is `None` if a loop of unknown length has any."""

    def flops(x: Instruction) -> int:
        return 2 * sum(count for _, count in products_in(x))

    total = sum(own * times for x, times in executed(body, flops) if (own := flops(x)))
    return None if np.isnan(total) else round(total)
