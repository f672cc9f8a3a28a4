"""Every public array function compiles for every chip, with its gradient."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType

import broadax as bx
from chips.compilers import array, compiled, mesh_of, scratch
from chips.reading import COLLECTIVES, bits, loop_steps
from tests.oracles import BF16

SHAPE = 512, 256

# Each takes an array of SHAPE, whose rows are shared out among the devices, and a bias.
CALLS = {
    "as_strided": lambda x, b: bx.as_strided(x, (512, 40, 9), (256, -5, 3), 200),
    "broadcast_arrays": bx.broadcast_arrays,
    "broadcast_left": lambda x, b: bx.broadcast_left(x, 3),
    "broadcast_like": lambda x, b: bx.broadcast_like(b, x),
    "broadcast_to": lambda x, b: bx.broadcast_to(x, (*SHAPE, 3), axes=0),
    "broadcast_views": lambda x, b: [v.materialize() for v in bx.broadcast_views(x, b)],
    "elementwise": bx.elementwise(lax.mul),
    "expand": lambda x, b: bx.expand(x, (3, -1, -1)),
    "fold": lambda x, b: bx.fold(x.reshape(512, 32, 8), (512, 108), 1, step=3, dilation=2),
    "precise": bx.precise(jax.grad(lambda x, b: ((x + b[None]) ** 2).sum(), 1)),
    "sliding_window_view": lambda x, b: bx.sliding_window_view(x, 7, 1, step=2, dilation=3),
    "sum_like": bx.sum_like,
    "sum_to_shape": lambda x, b: bx.sum_to_shape(x, b.shape),
    "view": lambda x, b: (2 * bx.view(x)[:, ::-2].sliding_window(4, 1)).sum(-1),
}
MESHES = {
    "one device": (1, AxisType.Auto),
    "four, automatic": (4, AxisType.Auto),
    "four, explicit": (4, AxisType.Explicit),
}


def test_no_array_function_is_left_out():
    functions = [name for name in bx.__all__ if inspect.isfunction(getattr(bx, name))]
    homes = {name: getattr(bx, name).__module__.split(".")[1] for name in functions}
    assert {name for name in functions if homes[name] in ("_arrays", "_views")} <= set(CALLS)


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", CALLS)
def test_forward_and_backward(name, mesh, chip):
    def both(x, b):
        result, pullback = jax.vjp(CALLS[name], x, b)
        return result, pullback(jax.tree.map(jnp.sin, result))

    mesh = mesh_of(chip, *MESHES[mesh])
    program = compiled(both, array(mesh, SHAPE, BF16, "data"), array(mesh, SHAPE[1:], BF16))
    assert max(loop_steps(program), default=0) <= 16
    assert scratch(program) < 2**23
    if name != "precise":  # whose own derivative is taken outside it
        assert bits(program, *COLLECTIVES) <= {32}
