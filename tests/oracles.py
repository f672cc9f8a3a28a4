"""NumPy in float64 as the reference, and the strategies and meshes that tests share."""

import os
import re

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

BF16 = jnp.bfloat16
CPU_ONLY = {**os.environ, "JAX_PLATFORMS": "cpu"}
"""The environment for child processes, which must not compete for an accelerator's memory."""


def wide(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def normal(shape, dtype=jnp.float32, seed=0):
    """Random data off centre: ones often sum exactly, and centred data hides a stalled sum."""
    return jnp.asarray(np.random.default_rng(seed).normal(0.1, 1, shape).astype(dtype))


def exact_sum(x, shape, positions=None):
    x = wide(x)
    positions = range(x.ndim - len(shape), x.ndim) if positions is None else positions
    kept = {i for i, size in zip(positions, shape, strict=True) if size == x.shape[i]}
    return x.sum(tuple(i for i in range(x.ndim) if i not in kept)).reshape(shape)


def error(got, exact):
    return np.linalg.norm(wide(got) - wide(exact)) / np.linalg.norm(wide(exact))


def assert_rounded_once(got, exact):
    rounding = error(np.asarray(exact).astype(got.dtype), exact)
    assert error(got, exact) <= 1.1 * rounding + 2e-6


def pullback(fn, x, cotangent):
    return jax.vjp(fn, x)[1](cotangent)[0]


def collectives(fn, *args):
    text = jax.jit(fn).lower(*args).compile().as_text()
    names = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return set(re.findall(rf" ({names})(?:-start)?\(", text))


def examples(count):
    """Hypothesis's settings for `count` examples under `--all`, and in proportion without it."""
    return settings(max_examples=max(count * settings.default.max_examples // 50, 2))


shapes = st.lists(st.integers(0, 4), max_size=4).map(tuple)


@st.composite
def placements(draw):
    """A small shape, a large one, and the positions of the first's axes in the second."""
    large = draw(shapes)
    positions = tuple(i for i in range(len(large)) if draw(st.booleans()))
    return tuple(draw(st.sampled_from([large[i], 1])) for i in positions), large, positions


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu"))


AUTO, EXPLICIT = make_mesh(AxisType.Auto), make_mesh(AxisType.Explicit)


def put(x, mesh, *parts, **kwargs):
    return jax.device_put(x, NamedSharding(mesh, P(*parts, **kwargs)))


def assert_sharded(x, mesh, *parts):
    assert x.sharding.is_equivalent_to(NamedSharding(mesh, P(*parts)), x.ndim)


def quick_jit(fn, **options):
    """XLA makes the same program, and LLVM does not optimise it: for oracles, and for reading."""
    return jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0}, **options)


def scratch(fn, *args):
    """The bytes that the compiled `fn` needs besides its arguments and results."""
    return quick_jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes
