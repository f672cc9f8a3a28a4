"""What `fast` costs on an H100, in counts that are read from the compiled programs."""

from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import broadax as bx
from chips import chains
from chips.compilers import INSTALLED, array, compiled, mesh_of, scratch
from chips.floor import floor_of
from chips.problems import PROBLEMS, chosen, ways_of
from chips.reading import results
from chips.speed import compiled_for
from chips.traffic import traffic
from tests.oracles import error, normal

pytestmark = pytest.mark.usefixtures("default_promotion")
needs_the_compiler = pytest.mark.skipif("H100" not in INSTALLED, reason="needs the GPU compiler")

MOST = {
    "head, 256k words": (1, 0.9),
    "head, 4,096 tokens": (1, 1),
    "head, 512k words": (1, 0.9),
    "head, odd sizes": (1, 0.9),
    "capped head": (1, 0.9),
    "shifted head": (1, 0.9),
    "distillation": (1, 1),
    "preference": (4 / 3, 1),
    "two-sided": (4 / 3, 0.75),
    "two-sided, by diagonals": (4 / 3, 0.9),
    "top_k": (1, 1.1),
    "argsort": (1, 1.1),
    "approx_min_k": (1, 1.1),
    "k-means": (1, 1.1),
    "nearest point": (1, 1),
    "forces": (1, 0.6),
    "density": (1, 0.6),
    "Chamfer": (1, 0.6),
    "Chamfer, 16 features": (1, 1),
    "attention": (1, 1.15),
    "attention, causal": (0.7, 0.9),
    "attention, window": (0.12, 0.25),
    "sliced head": (0.25, 0.3),
    "quantiser": (0.5, 0.75),
}
"""The matmul work and the floor, over stock JAX's."""


def check(name, devices):
    problem, (work, floor) = PROBLEMS[name], MOST[name]
    stock, ours = (compiled_for(problem, fn, devices) for fn in ways_of(problem)[:2])
    theirs, own = floor_of(stock), floor_of(ours)
    assert own.flops <= 1.01 * work * theirs.flops
    assert own.seconds <= floor * theirs.seconds
    assert own.waits == 0
    assert scratch(ours) <= min(6 * 2**30, scratch(stock))
    assert traffic(ours) <= 1.01 * traffic(stock)


@needs_the_compiler
@pytest.mark.parametrize("name", MOST)
def test_on_one_device(name):
    check(name, 1)


@needs_the_compiler
@pytest.mark.parametrize(
    "name", ["head, 256k words", "argsort", "forces", "attention", "attention, window"]
)
def test_on_each_of_four(name):
    check(name, 4)


TERMS = {
    "a bandwidth": (lambda d, scale: (d / 0.3) ** 2, 1),
    "a scale for each feature": (lambda d, scale: (d / scale) ** 2, 1.2),
    "Laplace": (lambda d, scale: abs(d) / scale, 1.2),
    "a cosine": (lambda d, scale: jnp.cos(d * scale), 1.1),
    "a power": (lambda d, scale: abs(d * scale) ** 1.5, 1.1),
}
"""For some of these stock JAX stores no pairs of features, and for others 8 GiB."""


@needs_the_compiler
@pytest.mark.parametrize("name", TERMS)
def test_a_mixture_of_many_features(name):
    term, most = TERMS[name]

    def loss(means, scales, x):
        return jax.nn.logsumexp(-term(x[:, None] - means, scales).sum(-1), 1).mean()

    args = [array(mesh_of("H100"), (n, 64), jnp.float32) for n in (512, 512, 2**16)]
    fn = jax.value_and_grad(loss, (0, 1))
    stock, ours = (compiled(way, *args) for way in (fn, bx.fast(fn)))
    assert floor_of(ours).seconds <= most * floor_of(stock).seconds
    assert scratch(ours) <= 2**31


@needs_the_compiler
def test_signs_that_two_gradients_share_are_not_stored():
    def loss(x, y):
        d = abs(x[:, None] - y).sum(-1)
        return jnp.maximum(1 - d, 0).min(0).mean() + d.min(1).mean()

    args = [array(mesh_of("H100"), (n, 200), jnp.float32) for n in (6000, 6001)]
    fn = jax.value_and_grad(loss, (0, 1))
    assert scratch(compiled(bx.fast(fn), *args)) <= 2**31 < scratch(compiled(fn, *args))


@needs_the_compiler
@pytest.mark.parametrize("name", chosen(["chains"]))
def test_a_chain_with_an_independent_axis(name):
    problem = PROBLEMS[name]
    fn = ways_of(problem)[0]
    ways = fn, bx.fast(fn), bx.fast(fn, max_bytes=2**26)
    stock, ours, bounded = (compiled_for(problem, way) for way in ways)
    assert floor_of(ours).seconds <= 1.15 * floor_of(stock).seconds
    assert scratch(ours) <= scratch(stock) / 4
    given = sum(prod(shape) * jnp.dtype(dtype).itemsize for shape, dtype in problem.arguments)
    assert scratch(bounded) <= min(scratch(stock) / 3, 2**29 + 3 * given)


@needs_the_compiler
@pytest.mark.parametrize("name", ["feed-forward", "gated", "convolved"])
def test_layers_whose_derivative_is_outside_take_no_more_memory(name):
    stock, _, ours = (compiled_for(PROBLEMS[name], fn) for fn in ways_of(PROBLEMS[name])[:3])
    assert scratch(ours) <= scratch(stock)


@needs_the_compiler
@pytest.mark.parametrize("outside", [False, True])
def test_a_step_on_one_long_sequence_holds_nothing_much_wider_than_the_model(outside):
    mesh, tokens, features, hidden, words = mesh_of("H100"), 131_072, 4096, 14_336, 128_256

    def matrix(rows=features, columns=features):
        return array(mesh, (rows, columns), jnp.bfloat16)

    block = dict.fromkeys(("q", "out"), matrix()) | dict.fromkeys("kv", matrix(columns=1024))
    block |= dict.fromkeys(("gate", "up"), matrix(columns=hidden)) | {"down": matrix(hidden)}
    weights = {"words": matrix(words), "head": matrix(columns=words), "blocks": [block] * 2}
    derive = partial(jax.value_and_grad, argnums=1)

    def loss(tokens, weights):
        return chains.llama(weights, tokens)

    step = derive(bx.fast(loss)) if outside else bx.fast(derive(loss))
    program = compiled(step, array(mesh, (tokens,), jnp.int32), weights)
    assert max(prod(shape) for _, shape in results(program, r"[\w-]+")) <= 2 * tokens * features
    assert scratch(program) < 20 * 2**30


@needs_the_compiler
def test_the_floor_counts_each_kind_of_work():
    mesh = mesh_of("H100")
    x, narrow = (array(mesh, (8192, 8192), dtype) for dtype in (jnp.float32, jnp.bfloat16))
    steps = floor_of(compiled(lambda x: lax.fori_loop(0, 5, lambda _, y: y @ x, x), narrow))
    assert (steps.flops, steps.waits) == (5 * 2 * 8192**3, 0)
    once = floor_of(compiled(jnp.exp, x))
    assert (once.nbytes, once.operations, once.kernels) == (8 * 8192**2, 8 * 8192**2, 1)
    pairs = floor_of(compiled(lambda x: jnp.exp(x[:, :1] - x[0]).sum(1), x))
    assert pairs.nbytes < 8192**2 < pairs.operations / 9
    assert floor_of(compiled(lambda x: lax.while_loop(lambda y: y[0, 0] < 9, jnp.exp, x), x)).waits


@needs_the_compiler
def test_a_plan_has_the_matmul_work_of_each_device():
    mesh = mesh_of("H100", 4)
    h, w = (
        array(mesh, (65_536, 2048), jnp.bfloat16, "data"),
        array(mesh, (131_072, 2048), jnp.bfloat16),
    )
    problem = PROBLEMS["head, 64k tokens"]
    plan = bx.plan(problem.derive(problem.fn), h, w, array(mesh, (65_536,), jnp.int32, "data"))
    assert plan.flops == plan.stock_flops == 3 * 2 * 16_384 * 2048 * 131_072
    assert plan.peak < plan.stock_peak / 3


SMALL = {
    "head, 256k words": lambda: (normal((4096, 8)), normal((50, 8), seed=1), np.arange(4096) % 50),
    "two-sided": lambda: (normal((4096, 8)) / 3, normal((4096, 8), seed=1)),
    "top_k": lambda: (normal((512, 8)), normal((4096, 8), seed=1)),
    "forces": lambda: (normal((2500, 3)), normal((90, 3), seed=1)),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_loop_by_hand_has_stock_values(name):
    stock, *_, by_hand = ways_of(PROBLEMS[name])
    results = (jax.tree.leaves(jax.jit(fn)(*SMALL[name]())) for fn in (by_hand, stock))
    assert max(error(*pair) for pair in zip(*results, strict=True)) < 0.01
