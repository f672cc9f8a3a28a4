"""Windows compile, with no loop over them and little scratch, forwards and backwards."""

from math import prod

import jax
import jax.numpy as jnp
import pytest
from jax import export
from jax.sharding import AxisType

import broadax as bx
from chips.compilers import GPUS, array, compiled, mesh_of, scratch
from chips.reading import bits, loop_steps, results
from tests.oracles import BF16, pullback

# shape, window, axis, step, dilation
WINDOWS = [
    ((4, 8000), 256, 1, 1, 1),
    ((200, 5000), 5, 1, 1, 1),
    ((40_000,), 4096, 0, 1, 1),
    ((256, 4200), 4096, 1, 1, 1),
    ((4_000_000,), 4096, 0, 100, 1),
    ((64, 480_000), 400, 1, 160, 1),
    ((20_000_000,), 5, 0, 2, 1),
    ((1_000_003,), 4, 0, 3, 1),
    ((16, 2_000_000), 3, 1, 4, 1),
    ((16, 100_000, 80), 3, 1, 1, 512),
    ((8, 400_000), 400, 1, 160, 7),
    ((32, 224, 224, 3), (7, 7), (1, 2), 2, 1),
    ((32, 64, 112, 112), (3, 3), (2, 3), 1, 2),
    ((32, 64, 112, 112), (3, 3), (2, 3), 2, 3),
    ((4096, 4096), (64, 64), (0, 1), 24, 1),
    ((4200, 40), (4096, 4), (0, 1), (3, 2), 1),
]
READS = {
    **{
        str(case): (
            case[0],
            lambda x, c=case: bx.sliding_window_view(x, c[1], c[2], step=c[3], dilation=c[4]),
        )
        for case in WINDOWS
    },
    "patches of a flat image": (
        (1024**2,),
        lambda x: bx.as_strided(x, (1020, 1020, 5, 5), (1024, 1, 1024, 1)),
    ),
    "interleaved and reversed": (
        (30_000,),
        lambda x: bx.as_strided(x, (4000, 4000), (-3, 2), 15_000),
    ),
    "every third": ((2**25,), lambda x: bx.view(x)[::3].materialize()),
}


def both_ways(read, x, *parts):
    """The two compiled programs, and the windows' bytes on each device."""
    mesh = x.sharding.mesh
    shape = jax.eval_shape(read, jax.ShapeDtypeStruct(x.shape, x.dtype)).shape
    g = array(mesh, shape, x.dtype, *parts)
    programs = compiled(read, x), compiled(lambda x, g: pullback(read, x, g), x, g)
    return programs, prod(shape) * x.dtype.itemsize // mesh.size


@pytest.mark.parametrize("name", READS)
def test_loops_and_scratch(name, chip):
    shape, read = READS[name]
    # Each kind of chip sees both dtypes.
    dtype = BF16 if chip in ("H100", "TPU v5e") else jnp.float32
    programs, size = both_ways(read, array(mesh_of(chip), shape, dtype))
    for program in programs:
        assert max(loop_steps(program), default=0) <= (0 if chip in GPUS else 128)
        assert scratch(program) < 2 * size
        assert bits(program, "add", "reduce-window") <= {32} or name == "every third"  # adds zeros
        assert not results(program, "scatter")


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("case", [WINDOWS[1], WINDOWS[5], WINDOWS[11]], ids=str)
def test_a_sharded_batch_needs_no_communication(case, kind, chip):
    shape, read = READS[str(case)]
    programs, size = both_ways(read, array(mesh_of(chip, 4, kind), shape, BF16, "data"), "data")
    for program in programs:
        assert not results(program, "all-gather", "all-reduce", "all-to-all", "collective-permute")
        assert scratch(program) < 2 * size


@pytest.mark.parametrize(("step", "dilation"), [(1, 1), (16, 1), (2, 3)])
def test_a_program_exported_with_symbolic_sizes(step, dilation, chip):
    def round_trip(x):
        windows = bx.sliding_window_view(x, 40, 1, step=step, dilation=dilation)
        return bx.fold(jnp.sin(windows), x.shape, 1, step=step, dilation=dilation)

    spec = jax.ShapeDtypeStruct(export.symbolic_shape("b, 16 * n + 128"), BF16)
    exported = export.export(jax.jit(round_trip), platforms=["cpu", "cuda", "tpu"])(spec)
    program = compiled(exported.call, array(mesh_of(chip), (4, 8000), BF16))
    assert loop_steps(program) == []
    assert bits(program, "add", "reduce-window") == {32}
