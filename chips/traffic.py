"""Reading from a compiled program what its devices send each other."""

import math
import re
from typing import NamedTuple

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-done)?\("
)
_CALLED = re.compile(r"(?:body|calls|to_apply|_computations?)=\{?((?:%[\w.-]+(?:, )?)+)")


class Collective(NamedTuple):
    name: str
    nbytes: int
    """Of its results on one device, each time that it runs."""
    times: int
    in_loop: bool


def _bytes_in(types):
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in shape.split(",") if n)
        for bits, shape in arrays
    )


def collectives_in(program):
    """A loop whose length XLA does not know counts as one step, as those of `fast` then are.

    Of a conditional, the branch that sends most counts.
    """
    parts = re.findall(r"^(ENTRY )?(%[\w.-]+) \(.*?\{$(.*?)^\}", program.as_text(), re.M | re.S)
    lines = {name: body.splitlines() for _, name, body in parts}

    def found(name, times, in_loop):
        for line in lines[name]:
            if match := _COLLECTIVE.search(line):
                yield Collective(match[2], _bytes_in(match[1]), times, in_loop)
            steps = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            inside, inner = in_loop or " while(" in line, times * int(steps[1] if steps else 1)
            names = re.findall(r"%[\w.-]+", " ".join(_CALLED.findall(line)))
            called = [list(found(each, inner, inside)) for each in names]
            if " conditional(" in line:
                called = [max(called, key=lambda each: sum(x.nbytes * x.times for x in each))]
            yield from (x for each in called for x in each)

    return list(found(next(name for entry, name, _ in parts if entry), 1, False))


def traffic(program):
    """The bytes that the collectives of a call give one device."""
    return sum(each.nbytes * each.times for each in collectives_in(program))
