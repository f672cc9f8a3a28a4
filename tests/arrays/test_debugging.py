"""JAX's debugging switches treat each of our primitives as they treat `lax`'s."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import broadax as bx
from tests.oracles import BF16, normal, pullback

WINDOWS = np.arange(3)[:, None] + np.arange(2)
STRIDED = 2 * np.arange(2)[:, None] + 3 * np.arange(2)


def added_back(read):
    return lambda x: pullback(read, jnp.zeros(4, x.dtype), x)


windows_added_back = added_back(lambda x: bx.sliding_window_view(x, 2))

# name: ours, and the same in stock JAX. Each takes an array of shape (3, 2).
PAIRS = {
    "broadcast": (lambda x: bx.broadcast_to(x, (2, 3, 2)), lambda x: lax.broadcast(x, (2,))),
    "sum": (lambda x: bx.sum_to_shape(x, ()), jnp.sum),
    "sum_like": (lambda x: bx.sum_like(x, 1.0), jnp.sum),
    "windows": (lambda x: bx.sliding_window_view(x, 2, 0), lambda x: jnp.stack([x[:2], x[1:]], 2)),
    "windows added back": (windows_added_back, added_back(lambda x: x[WINDOWS])),
    "strides": (lambda x: bx.as_strided(x, (2, 2), (2, 3)), lambda x: x.ravel()[STRIDED]),
    "View.sum": (lambda x: bx.view(x).broadcast_to((2, 3, 2)).sum(), lambda x: 2 * x.sum()),
    "View operator": (lambda x: (2 * bx.view(x)[::-1]).materialize(), lambda x: 2 * x[::-1]),
}
TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None]),
    "grad": lambda f: jax.grad(lambda x: (f(x) ** 2).sum()),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
}
each_pair = pytest.mark.parametrize("name", PAIRS)


@each_pair
@pytest.mark.parametrize("transform", ["eager", "jit", "grad"])
@pytest.mark.parametrize(("switch", "value"), [(jax.debug_nans, "nan"), (jax.debug_infs, "inf")])
def test_a_bad_value_raises(name, transform, switch, value):
    good = normal((3, 2))
    bad = good.at[0].set(float(value))
    for fn in map(TRANSFORMS[transform], PAIRS[name]):
        with switch(True):
            for _ in range(2):  # JAX checks the first call and later ones in different places
                with pytest.raises(FloatingPointError, match=value):
                    fn(bad)
                assert np.isfinite(fn(good)).all()


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize(
    ("call", "primitive"),
    [
        (lambda g: bx.sum_to_shape(g, ()), "broadax_sum"),
        (windows_added_back, "broadax_overlap_add"),
    ],
)
def test_the_primitive_that_made_the_nan_is_named(call, primitive, jit):
    g = jnp.zeros((3, 2)).at[0, 1].set(np.inf).at[1, 0].set(-np.inf)
    with (
        jax.debug_nans(True),
        jax.disable_jit(not jit),
        pytest.raises(FloatingPointError, match=f"encountered in {primitive}"),
    ):
        call(g)


@each_pair
@pytest.mark.parametrize(
    "switches",
    [
        [jax.disable_jit],
        [jax.check_tracer_leaks],
        [jax.enable_checks],
        [jax.disable_jit, jax.check_tracer_leaks, jax.enable_checks, jax.debug_nans],
    ],
    ids=["disable_jit", "check_tracer_leaks", "enable_checks", "together"],
)
def test_results_do_not_change(name, switches):
    x = normal((3, 2))
    for transform in TRANSFORMS.values():
        ours, stock = map(transform, PAIRS[name])
        with contextlib.ExitStack() as stack:
            for switch in switches:
                stack.enter_context(switch(True))
            got = ours(x)
        chex.assert_trees_all_close(got, stock(x), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("switch", [jax.disable_jit, jax.check_tracer_leaks, jax.enable_checks])
def test_narrow_gradients_stay_wide(switch):
    def loss(x):
        return bx.view(x).sliding_window(300).broadcast_to((3, 301, 300)).materialize().sum()

    with switch(True):
        assert jax.grad(loss)(jnp.ones(600, BF16)).max() == BF16(900)


@each_pair
def test_a_leaked_result_is_caught(name):
    leaked = []
    with jax.check_tracer_leaks(True), pytest.raises(Exception, match="Leaked trace"):
        jax.jit(lambda x: leaked.append(PAIRS[name][0](x)))(normal((3, 2)))
