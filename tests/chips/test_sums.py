"""Sums are float32 in the compiled program, and store no copy of their operand."""

import subprocess
import sys
from math import prod
from pathlib import Path

import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import broadax as bx
from chips.accumulations import bias, gradient, local_bias, mapped
from chips.compilers import INSTALLED, array, compiled, mesh_of, scratch
from chips.reading import COLLECTIVES, bits
from tests.oracles import BF16

ROOT = Path(__file__).parents[2]
ADDING = "add", "reduce", "reduce-window", "scatter", *COLLECTIVES


def gathered(x):
    return lax.all_gather(x, "data", tiled=True)


# Each sums the rows of `g`, which are shared out among four devices. `b` is one row.
ACROSS_DEVICES = {
    "sum_to_shape": lambda b, g: bx.sum_to_shape(g, b.shape),
    "sum_to_shape, cast by the caller": lambda b, g: bx.sum_to_shape(
        g, b.shape, dtype=jnp.float32
    ).astype(b.dtype),
    "sum_like": lambda b, g: bx.sum_like(g, b),
    "View.sum": lambda b, g: bx.view(g).sum(0),
    "a broadcast's gradient": lambda b, g: gradient(bx.broadcast_like)(b, g, g),
    "precise": bx.precise(lambda b, g: gradient(lambda b, x: x + b)(b, g, g)),
    "sum_like in shard_map": mapped(lambda b, g: bx.sum_like(g, b), P(), P("data")),
    "precise around shard_map": bx.precise(lambda b, g: local_bias(b, g, g)),
    "precise in shard_map": mapped(
        bx.precise(lambda b, g: gradient(lambda b, x: x + b)(b, g, g)), P(), P("data")
    ),
    "precise around an all-gather": bx.precise(
        lambda b, g: gradient(mapped(gathered, P("data"), out="data"))(g[::4], g)
    ),
}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
@pytest.mark.parametrize("name", ACROSS_DEVICES)
def test_the_all_reduce_is_float32(name, dtype, kind, chip):
    mesh = mesh_of(chip, 4, kind)
    args = array(mesh, (1, 256), dtype), array(mesh, (8192, 256), dtype, "data")
    program = compiled(ACROSS_DEVICES[name], *args)
    assert bits(program, *COLLECTIVES) == bits(program, *ADDING) == {32}


def test_stock_jax_all_reduces_in_16_bits(chip):
    mesh = mesh_of(chip, 4)
    program = compiled(bias, array(mesh, (256,), BF16), array(mesh, (8192, 256), BF16, "data"))
    assert bits(program, *COLLECTIVES) == {16}


# In float32, none of these fits a TPU's fast memory, where a copy would not count as scratch.
@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
@pytest.mark.parametrize(
    ("large", "small"),
    [
        ((65536, 1024), (1024,)),
        ((65536, 1024), (65536, 1)),
        ((256, 64, 56, 56), (64, 1, 1)),
        ((256, 56, 56, 64), (256, 1, 1, 64)),
        ((64, 12, 256, 256), (64, 1, 1, 256)),
        ((20_000_003, 3), (3,)),
        ((2**26,), ()),
    ],
    ids=str,
)
def test_no_copy_of_the_operand(large, small, dtype, chip):
    x = array(mesh_of(chip), large, dtype)
    program = compiled(lambda g, x: bx.sum_to_shape(g * x, small), x, x)
    assert bits(program, *ADDING) == {32}
    assert scratch(program) < prod(large)


def cells(text):
    """The table of sums in `text`, by sum and chip."""
    table = text[text.index("| Sum |") :].split("\n\n")[0]
    (_, *chips), _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    return {(name, c): cell for name, *row in rows for c, cell in zip(chips, row, strict=True)}


@pytest.mark.skipif(not INSTALLED, reason="needs the `chips` extra")
def test_the_manual_shows_what_the_compilers_say():
    printed = subprocess.check_output([sys.executable, "-m", "chips"], cwd=ROOT, text=True)
    shown = cells((ROOT / "docs/devices.md").read_text())
    assert cells(printed) == {key: cell for key, cell in shown.items() if key[1] in INSTALLED}
