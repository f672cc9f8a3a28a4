"""Every strategy of the planner against the float64 oracle, on shapes drawn so as to reach it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import broadax as bx
from broadax._cpu.sum_plan import Cut, Loop, Reduce
from broadax._cpu.sums import plan_for
from tests.oracles import BF16, assert_rounded_once, exact_sum, examples, normal

n = st.integers
primes = st.sampled_from([4099, 5003, 7919])

# name: (sizes, summed axes, what the plan must look like)
STRATEGIES = {
    "small": ((n(2, 30), n(2, 30)), (0,), lambda p: isinstance(p, Reduce)),
    "library, kept innermost": ((n(99, 300), n(64, 99)), (0,), lambda p: isinstance(p, Reduce)),
    "library, summed innermost": ((n(99, 300), n(99, 300)), (1,), lambda p: isinstance(p, Reduce)),
    "one loop": ((primes, n(2, 16)), (1,), lambda p: isinstance(p, Loop) and p.then is None),
    "two short runs in one loop": (
        (n(5, 7), n(300, 400), n(4, 7)),
        (0, 2),
        lambda p: isinstance(p, Loop) and len(p.axes) == 2,
    ),
    "peeled loop": ((n(2, 16), primes), (0,), lambda p: p.peeled > 0),
    "loop, then reduce": (
        (n(130, 200).map(lambda k: 16 * k), n(2, 7)),
        (0,),
        lambda p: isinstance(p, Loop) and isinstance(p.then, Reduce),
    ),
    "loop, then loop": (
        (n(9000, 9999).map(lambda k: 64 * k), n(2, 3)),
        (0,),
        lambda p: isinstance(p, Loop) and isinstance(p.then, Loop | Cut),
    ),
    "cut": ((n(1, 3), primes, n(2, 7)), (1,), lambda p: isinstance(p, Cut)),
    "cut, with another run to sum": (
        (primes, n(2, 5), n(2, 5)),
        (0, 2),
        lambda p: isinstance(p, Cut) and p.tail.then is not None,
    ),
}


def check(shape, axes, dtype):
    x = normal(shape, dtype)
    small = tuple(1 if i in axes else size for i, size in enumerate(shape))
    assert_rounded_once(bx.sum_to_shape(x, small), exact_sum(x, small))


@pytest.mark.parametrize("name", STRATEGIES)
@examples(5)
@given(data=st.data(), dtype=st.sampled_from([jnp.float32, BF16]))
def test_each_strategy(name, data, dtype):
    sizes, axes, reached = STRATEGIES[name]
    shape, dtype = data.draw(st.tuples(*sizes)), jnp.float16 if name == "peeled loop" else dtype
    assert reached(plan_for(shape, axes, np.dtype(dtype)))
    check(shape, axes, dtype)


@given(data=st.data(), dtype=st.sampled_from([jnp.float32, BF16, jnp.float16, jnp.float8_e5m2]))
def test_any_pattern_of_axes(data, dtype):
    shape = data.draw(st.permutations([67, *data.draw(st.lists(n(1, 9), min_size=3, max_size=5))]))
    check(tuple(shape), data.draw(st.sets(n(0, len(shape) - 1), min_size=1)), dtype)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="plans are for the CPU")
@pytest.mark.parametrize("dtype", [jnp.float32, BF16, jnp.float16])
@pytest.mark.parametrize(
    ("shape", "small"),
    [
        ((200_003, 3), (3,)),
        ((200_003, 3), (200_003, 1)),
        ((200_003, 2), (200_003, 1)),
        ((47, 65_537), (65_537,)),
        ((2, 100_003, 3), (100_003, 1)),
        ((64, 28, 28, 64), (64,)),
    ],
)
def test_the_producer_is_not_stored(shape, small, dtype):
    x = jax.ShapeDtypeStruct(shape, dtype)
    compiled = jax.jit(lambda g, x: bx.sum_to_shape(g * x, small)).lower(x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.size * x.dtype.itemsize / 2
