"""On any program, `precise` computes what stock JAX does, up to rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from jax import lax

import broadax as bx
from broadax._precision.kinds import KINDS
from tests.oracles import examples, normal, wide

pytestmark = pytest.mark.usefixtures("default_promotion")

N = 4
IDS = np.array([0, 2, 0, 0])

# A layer maps a parameter `p` and an activation `x`, both `(N, N)`, to the next activation.
LAYERS = {
    "bias": lambda p, x: x + p[0],
    "gain": lambda p, x: x * p[:, :1],
    "dense": lambda p, x: jnp.tanh(x @ p),
    "lookup": lambda p, x: x - p[IDS],
    "segments": lambda p, x: jax.ops.segment_sum(x * p, IDS, N) / 2,
    "cumsum": lambda p, x: (x + p).cumsum(0) / 4,
    "pool": lambda p, x: lax.reduce_window(x * p, 0.0, lax.add, (3, 1), (1, 1), "SAME") / 2,
    "reuse": lambda p, x: sum(jnp.roll(x, i) * p for i in range(7)) / 4,
    "norm": lambda p, x: x - x.mean(0) + p.sum() / 8,
    "ties": lambda p, x: x + jnp.stack([p, p]).max(0),
    "float32": lambda p, x: jnp.sin(x.astype(jnp.float32) + p[0, 0]).astype(x.dtype),
    "pieces": lambda p, x: jnp.concatenate([x[1:] + p[0], p.T[:1]]),
    "broadax": lambda p, x: x * bx.broadcast_like(p[1], x),
    "constant": lambda p, x: jnp.ones_like(x),
}


def in_a_ref(f):
    def layer(p, x):
        ref = jax.new_ref(x)
        ref[...] += f(p, x)
        ref[...] += f(x, p)
        return ref[...] / 2

    return layer


def scanned(f, steps, total):
    def layer(p, x):
        def step(state, scale):
            y = f(p, state[0] * scale)
            return (y, state[1] + y), y

        (last, added), stack = lax.scan(
            step, (x, x * 0), jnp.linspace(0.5, 1, steps, dtype=x.dtype)
        )
        return last / 2 + (added if total else stack.sum(0)) / 4

    return layer


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": lambda f: lambda *args: jax.checkpoint(f)(*args),
    "cond": lambda f: lambda p, x: lax.cond(jnp.isfinite(x).all(), f, lambda p, x: p, p, x),
    "vmap": lambda f: lambda p, x: jax.vmap(f, (None, 0))(p, jnp.stack([x, -x])).mean(0) + x,
    "twice": lambda f: lambda p, x: f(p, f(p, x)),
    "scan of one": lambda f: scanned(f, 1, True),
    "scan, stacked": lambda f: scanned(f, 3, False),
    "scan, added": lambda f: scanned(f, 2, True),
    "ref": in_a_ref,
    "grad": lambda f: lambda p, x: jax.grad(lambda p: jnp.sin(f(p, x)).sum() / 8)(p) + x,
}


def build(tree):
    match tree:
        case str():
            return LAYERS[tree]
        case tuple((name, inner)):
            return WRAPPERS[name](build(inner))
    first, second = map(build, tree)
    return lambda p, x: second(p, first(p, x))


def in_while(gradient, p, xs):
    step = lambda s: (s[0] + 1, s[1] + gradient(p, xs[s[0]]))  # noqa: E731
    return lax.while_loop(lambda s: s[0] < len(xs), step, (0, p * 0))[1]


STEPS = {
    "once": lambda gradient, p, xs: gradient(p, xs[0]),
    "per example": lambda gradient, p, xs: jax.vmap(gradient, (None, 0))(p, xs).sum(0),
    "scan": lambda gradient, p, xs: lax.scan(lambda t, x: (t + gradient(p, x), None), p, xs)[0],
    "while": in_while,
}

TREES = st.recursive(
    st.sampled_from(sorted(LAYERS)),
    lambda trees: (
        st.tuples(st.sampled_from(sorted(WRAPPERS)), trees)
        | st.lists(trees, min_size=2, max_size=2)
    ),
    max_leaves=3,
)


@pytest.mark.slow
@examples(25)
@given(
    TREES,
    st.sampled_from(sorted(STEPS)),
    st.sampled_from([jnp.float16, jnp.float32]),
    st.booleans(),
    st.none() | st.sets(st.sampled_from(sorted(KINDS))),
)
def test_it_agrees_with_float32(tree, step, stored, forward, kinds):
    assume(not ("ref" in str(tree) and "checkpoint" in str(tree)))  # which jax 0.10 fails on

    def fn(p, xs):
        loss = lambda p, x: jnp.sin(build(tree)(p.astype(x.dtype), x)).sum()  # noqa: E731
        return STEPS[step](jax.grad(loss), p, xs)

    p, xs = normal((N, N), jnp.float16) / 2, normal((2, N, N), jnp.float16, 1) / 2
    args = p.astype(stored), xs
    try:
        exact = wide(jax.jit(fn)(p.astype(jnp.float32), xs.astype(jnp.float32)))
    except Exception:
        assume("ref" not in str(tree))  # stock JAX cannot differentiate every nesting of refs
        raise
    stock = jax.jit(fn)(*args)
    with jax.enable_checks(True):
        got = jax.jit(bx.precise(fn, forward=forward, kinds=kinds))(*args)
    assert jax.typeof(got) == jax.typeof(stock)
    allowed = 0.02 * (1 + abs(exact).max()) + 4 * abs(wide(stock) - exact).max()
    assert abs(wide(got) - exact).max() <= allowed
    assert not [f for f in bx.audit(bx.precise(fn), *args).findings if f.rule != "outer"]
