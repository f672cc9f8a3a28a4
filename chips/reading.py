"""Reading an optimized program."""

import re

_FLOAT = re.compile(r"\bb?f(\d+)\w*\[([\d,]*)\]")

COLLECTIVES = "all-reduce", "reduce-scatter"


def results(program, *operations):
    """The bits and the shape of each float array that these operations give."""
    names = "|".join(operations)
    lines = re.findall(
        rf"^\s*(?:ROOT )?%\S+ = (.*?) (?:{names})(?:-start)?\(", program.as_text(), re.M
    )
    return [
        (int(width), tuple(map(int, re.findall(r"\d+", shape))))
        for line in lines
        for width, shape in _FLOAT.findall(line)
    ]


def bits(program, *operations):
    """The widths of the floats that these operations give."""
    return {width for width, _ in results(program, *operations)}


def loop_steps(program):
    """For each loop, the constant that its condition compares with."""
    text, steps = program.as_text(), []
    for name in re.findall(r" while\(.*condition=(%[\w.-]+)", text):
        (body,) = re.findall(rf"^{re.escape(name)} .*?^}}", text, re.M | re.S)
        (limit,) = re.findall(r" constant\((\d+)\)", body)
        steps.append(int(limit))
    return steps
