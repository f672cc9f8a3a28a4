"""Prints the bits that each kind of sum is accumulated in on each chip."""

import os
import re
import sys
import tempfile
from pathlib import Path

import jax

import broadax as bx

from .accumulations import ACCUMULATIONS, WIDTH
from .compilers import INSTALLED, TPUS, array, compiled, mesh_of
from .reading import results


def reduces_in_float32(machine_code):
    """A TPU's HLO gives a reduce the type of its result, whatever it adds in.

    In its machine code, a float32 reduce has float32 additions alone, and far fewer roundings.
    """
    additions = re.findall(r"= vadd\.(\S*f(?:32|16))", machine_code)
    roundings = re.findall(r"= (?:vpack|vcvt)\S*f16", machine_code)
    return set(additions) == {"f32"} and len(additions) > 32 * len(roundings)


def accumulator_bits(fn, accumulation, chip, dumps):
    for path in dumps.iterdir():
        path.unlink()
    mesh = mesh_of(chip, accumulation.devices)
    program = compiled(fn, *(array(mesh, *argument) for argument in accumulation.arguments))
    totals = results(program, *accumulation.operations)
    if accumulation.operations == ("while",):  # which also holds the terms
        totals = [(bits, shape) for bits, shape in totals if shape == (WIDTH,)]
    if accumulation.operations == ("reduce",) and chip in TPUS:
        code = "".join(path.read_text() for path in dumps.glob("*final_bundles.txt"))
        return 32 if reduces_in_float32(code) else 16
    return min(bits for bits, _ in totals)


def row(cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    if not INSTALLED:
        sys.exit('This needs the compilers: in an environment of its own, pip install ".[chips]"')
    with tempfile.TemporaryDirectory() as dumps:
        os.environ["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={dumps} --xla_jf_dump_llo_text=true"
        print(f"Bits in the running total, stock JAX → broadax, with jax {jax.__version__}\n")
        row(["Sum", *INSTALLED])
        print("|---" * (len(INSTALLED) + 1) + "|")
        for name, accumulation in ACCUMULATIONS.items():
            both = accumulation.stock, accumulation.ours or bx.precise(accumulation.stock)
            cells = [
                [accumulator_bits(fn, accumulation, chip, Path(dumps)) for fn in both]
                for chip in INSTALLED
            ]
            row([name, *(f"{stock} → {ours}" for stock, ours in cells)])


if __name__ == "__main__":
    main()
