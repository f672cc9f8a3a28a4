"""Shardings on an automatic mesh are learnt before XLA runs, and they change no value."""

import random
import subprocess
import sys
import warnings
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import broadax as bx
from benchmarks.idioms import NO_GRADIENT, PAIRS
from broadax._tiling.mesh import drafts
from broadax._tiling.mesh.shardings import Part, Placement
from chips.traffic import traffic
from tests.oracles import AUTO, CPU_ONLY, normal, put, quick_jit
from tests.tiling import heads, programs
from tests.tiling.cases import PROGRAMS, assert_same, density, loss_of, tiled
from tests.tiling.rounding import LOOPS
from tests.tiling.test_meshes import ALL, LABELS, MIXED, W, X, Y, both, compared, scratch
from tests.tiling.test_reducers import REDUCTIONS, with_odd_scores

H, LABELS = normal((4, 128, 32)) / 3, LABELS[:, :128]
fast = partial(bx.fast, max_bytes=2**15)
LINE = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))


def on(*parts, mesh=AUTO):
    return NamedSharding(mesh, P(*parts))


def exported_for(platform):
    """Like `jax.jit`, but it runs on CPU devices what was exported for `platform`."""

    def jit(fn, **options):
        def call(*args):
            anywhere = [export.DisabledSafetyCheck.platform()]
            jitted = jax.jit(fn, **options)
            program = export.export(jitted, platforms=[platform], disabled_checks=anywhere)(*args)
            assert "custom_call" not in program.mlir_module()
            return quick_jit(program.call, **options).lower(*args).compile()

        return call

    return jit


def in_microbatches(loss):
    def total(h, w, labels):
        halves = [jnp.stack(jnp.split(x, 2, 1)) for x in (h, labels)]
        return lax.scan(lambda sum_, x: (sum_ + loss(x[0], w, x[1]), None), 0.0, halves)[0]

    return total


def accumulated(step):
    def total(h, w, labels):
        def one(sums, x):
            value, (dh, dw) = step(x[0], w, x[1])
            return (sums[0] + value, sums[1] + dw), dh

        halves = [jnp.stack(jnp.split(x, 2, 1)) for x in (h, labels)]
        return lax.scan(one, (0.0, jnp.zeros_like(w)), halves)

    return total


def after_layers(loss):
    def total(h, w, labels):
        def layer(h, weights):
            return h + jax.nn.gelu(h @ weights, approximate=False) / 9, None

        return loss(lax.scan(jax.checkpoint(layer), h, w[:96].reshape(3, 32, 32))[0], w, labels)

    return total


STEPS = {
    "derivative inside": lambda wrap, loss: wrap(both(loss)),
    "derivative outside": lambda wrap, loss: both(wrap(loss)),
    "in a scan": lambda wrap, loss: both(in_microbatches(wrap(jax.checkpoint(loss)))),
    "around a scan": lambda wrap, loss: wrap(both(in_microbatches(jax.checkpoint(loss)))),
    "accumulated": lambda wrap, loss: accumulated(jax.jit(wrap(both(loss)))),
    "after layers": lambda wrap, loss: both(after_layers(wrap(loss))),
}


@contextmanager
def with_mesh(mesh):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        with mesh:
            yield


CONTEXTS = {"set_mesh": jax.set_mesh, "with mesh": with_mesh, "none": lambda _: jax.named_scope("")}


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("stated_by", ["arrays", "in_shardings", "constraints"])
@pytest.mark.parametrize("step", STEPS)
def test_a_head_is_tiled_wherever_its_shardings_are_stated(step, stated_by, context, platform):
    specs, args, options, loss = [P("a"), P("b"), P("a")], [H, W, LABELS], {}, heads.plain
    if stated_by == "arrays":
        args = [put(x, AUTO, *spec) for x, spec in zip(args, specs, strict=True)]
    elif stated_by == "in_shardings":
        options["in_shardings"] = [on(*spec) for spec in specs]
    else:
        args = [put(x, AUTO) for x in args]
        place = P if context != "none" else on

        def loss(h, w, labels):
            logits = lax.with_sharding_constraint(h @ w.T, place("a", None, "b"))
            return heads.cross_entropy(logits, labels).mean()

    jit = partial(exported_for(platform), out_shardings=on(), **options)
    with CONTEXTS[context](AUTO):
        ours, stock = (jit(STEPS[step](wrap, loss))(*args) for wrap in (fast, lambda fn: fn))
    assert_same(ours(*args), stock(*args))
    assert traffic(ours) <= 1.1 * traffic(stock)
    assert scratch(ours) < scratch(stock) - H.size * len(W) // 32 // 2


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_a_mixed_mesh_is_exported(platform):
    jit = exported_for(platform)
    with jax.set_mesh(MIXED):
        args = put(X, MIXED, "a"), put(Y, MIXED, "b")
        ours, stock = jit(tiled(both(density)))(*args), jit(both(density))(*args)
        assert_same(ours(*args), stock(*args))
    assert scratch(ours) < scratch(stock) / 4


def odd_vocabulary(h, w, labels):
    return heads.one_hot(h, w[:-3], labels % 1000)


LAYOUTS = {
    "sequence": ((None, ALL), ()),
    "batch and sequence, FSDP": (("a", "b"), (None, "a")),
    "sequence and vocabulary": ((None, "a"), ("b",)),
    "sequence or vocabulary": (("a", "b"), ("b", "a")),
    "features": (("a", None, "b"), (None, "b")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loss", [heads.shifted, heads.flattened, odd_vocabulary, heads.plain])
def test_a_head_with_an_axis_that_the_devices_do_not_divide(loss, layout):
    rows, weights = LAYOUTS[layout]
    args = put(H, AUTO, *rows), put(W, AUTO, *weights), put(LABELS, AUTO, *rows[:2])
    for fn in fast(both(loss)), both(fast(loss)):
        ours, stock = compared(fn, both(loss), *args)
        assert scratch(ours) < 0.6 * scratch(stock)


def test_a_slice_and_its_array_may_both_be_gathered():
    def fn(x, y):
        return density(x[:-1], y), density(x, -y), (y @ x.T)[:, :-1].max(1)

    def by_rows(x, y):
        scores = lax.with_sharding_constraint(y @ x.T, on(ALL))
        return jnp.sin(scores[:, :-1]).sum(1), lax.with_sharding_constraint(x, on())

    for each in fn, by_rows:
        args = put(jnp.tile(X, 4), AUTO, ALL), put(jnp.tile(Y, 4), AUTO, ALL)
        assert_same(jax.jit(tiled(each))(*args), each(*args))


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize(
    "before",
    [
        lambda h: jax.nn.gelu(h, approximate=False),
        lambda h: lax.top_k(jnp.tile(h, 2), 32)[0],
        lambda h: lax.ragged_dot(h, W[:96].reshape(3, 32, 32), np.int32([99, 200, 213])),
        lambda h: h * jax.random.normal(jax.random.key(0), h.shape),
        lax.composite(jnp.tanh, "test.tanh"),
    ],
    ids=["erf", "top_k", "ragged_dot", "random", "composite"],
)
def test_a_sharding_is_followed_through_any_operation(before, platform):
    def fn(h, w):
        return fast(lambda h: jnp.exp(h @ w.T).sum())(before(h))

    traced = jax.jit(fn).trace(put(H.reshape(512, 32), AUTO, ALL), put(W, AUTO))
    assert "tensor<128x32xf32>" in traced.lower(lowering_platforms=(platform,)).as_text()


def test_a_reshape_may_take_a_mesh_axis_apart():
    """Eight heads on four devices are two groups of four."""

    def loss(q, k):
        return (jax.nn.dot_product_attention(q, k, k) ** 2).sum()

    args = put(normal((1, 256, 8, 16)), LINE, None, None, "a"), put(normal((1, 256, 2, 16)), LINE)
    ours, stock = compared(fast(both(loss)), both(loss), *args, tolerance=1e-4)
    assert scratch(ours) < scratch(stock) / 4


def test_one_function_is_called_with_two_shardings():
    def fn(wrap, x, y):
        once = jax.jit(wrap(both(density)))
        return once(x, y), once(*(lax.with_sharding_constraint(z, on("b")) for z in (x, y)))

    args = put(X, AUTO, "a"), put(Y, AUTO)
    assert_same(jax.jit(partial(fn, tiled))(*args), jax.jit(partial(fn, lambda f: f))(*args))


@pytest.fixture
def guess_wrongly(monkeypatch):
    """Each array gets a sharding at random, whether or not the devices divide it."""

    def with_seed(seed, mesh):
        rng, from_placements = random.Random(seed), drafts.from_placements
        halves = [Part("a", 1, 2), Part("a", 2, 4) if mesh is LINE else Part("b", 1, 2)]

        def guess(var):
            axes = [[] for _ in var.aval.shape]
            for part in rng.sample(halves, rng.choice([1, 2, 2])):
                rng.choice(axes).append(part)
            joined = ([Part("a", 1, 4)] if mesh is LINE and x == halves else x for x in axes)
            return Placement(tuple(mesh.shape.items()), tuple(map(tuple, joined)))

        def wrong(context, placements):
            return from_placements(context, {var: guess(var) for var in placements})

        monkeypatch.setattr(drafts, "from_placements", wrong)

    return with_seed


@pytest.mark.parametrize("loops", LOOPS)
@pytest.mark.parametrize("seed", range(15, 31))  # stock JAX makes a NaN of its own for 14
def test_a_wrong_guess_changes_no_value_of_a_random_program(seed, loops, guess_wrongly):
    guess_wrongly(seed, mesh := [AUTO, LINE][seed % 2])
    with jax.enable_x64():
        fn, args = programs.program(seed), programs.arguments(seed)

        def with_gradient(*args):
            return fn(*args), jax.grad(programs.loss_of(fn), range(len(args)))(*args)

        ours = LOOPS[loops](bx.fast(with_gradient, max_bytes=[64, 64, 300, 300][seed % 4]))
        assert_same(ours(*(put(x, mesh) for x in args)), quick_jit(with_gradient)(*args), 1e-7)


@pytest.mark.parametrize("loops", LOOPS)
@pytest.mark.parametrize("name", [x for x in PROGRAMS | PAIRS if x != "by FFT"])
def test_a_wrong_guess_changes_no_value(name, loops, guess_wrongly):
    """Before jaxlib 0.12, XLA:CPU refuses an FFT of an array that it has gathered."""
    program = (PROGRAMS | PAIRS)[name]

    def fn(x, y):
        return program(x, y), name in NO_GRADIENT or jax.grad(loss_of(program), (0, 1))(x, y)

    guess_wrongly(name + loops, AUTO)
    x, y = X[:101], -X[:101] if name in PAIRS else Y[:87]
    got = LOOPS[loops](tiled(fn))(put(x, AUTO), put(y, AUTO))
    assert_same(got, quick_jit(fn)(x, y), 1e-4)


@pytest.mark.parametrize("loops", LOOPS)
@pytest.mark.parametrize("scores", [lambda q, keys: q[:, None] * keys - 99, with_odd_scores])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_padding_counts_in_no_reduction(name, scores, loops, logged):
    def fn(q, keys):
        return REDUCTIONS[name](lax.with_sharding_constraint(scores(q, keys), on(None, ALL)))

    q, keys = normal(6), normal(1009, seed=1)
    results = LOOPS[loops](bx.fast(fn, max_bytes=2**9))(put(q, AUTO), put(keys, AUTO))
    with jax.disable_jit():
        expected = REDUCTIONS[name](scores(q, keys))
    for got, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        nan_row = [3] if scores is with_odd_scores and got.ndim and got.dtype == np.float32 else []
        got, wanted = (np.delete(x, nan_row, 0) if nan_row else x for x in (got, wanted))
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)
    assert logged("tiled") or name in ("logsumexp of all", "argmax", "top_k")


def test_without_shardy_it_warns_once_and_names_the_way_out():
    def fn(x, y):
        return tiled(density)(x, y) + tiled(density)(y, x)

    args = put(X, AUTO, "a"), put(Y, AUTO)
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        with pytest.warns(UserWarning, match="jax_use_shardy_partitioner.*explicit axes") as caught:
            result = jax.jit(fn)(*args)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert len(caught) == 1
    assert_same(result, density(X, Y) + density(Y, X))


def test_a_program_with_nothing_to_tile_gets_no_draft(monkeypatch):
    monkeypatch.delattr(drafts, "lowered_again")
    assert_same(
        jax.jit(bx.fast(both(density)))(put(X, AUTO, "a"), put(Y, AUTO)), both(density)(X, Y)
    )


def test_source_lines_reach_the_compiled_loops():
    program = jax.jit(tiled(density)).lower(put(X, AUTO, "a"), put(Y, AUTO)).compile()
    lines = [x for x in program.as_text().splitlines() if " exponential(" in x]
    assert lines
    assert all("while/body" in x and "stack_frame_id" in x for x in lines)
    assert "cases.py" in program.as_text()


LOWER = """
import hashlib, sys, jax
jax.config.update("jax_num_cpu_devices", 4)
from tests.tiling.test_drafts import *

args = put(H, AUTO, "a", "b"), put(W, AUTO, None, "a"), put(LABELS, AUTO, "a", "b")
for step in STEPS.values():
    program = export.export(jax.jit(step(fast, heads.shifted)), platforms=["cpu", "tpu"])(*args)
    print(hashlib.sha256(program.mlir_module_serialized).hexdigest())
with open(sys.argv[1], "wb") as file:
    file.write(export.export(jax.jit(tiled(density)))(put(X, AUTO, "a"), put(Y, AUTO)).serialize())
"""
CALL = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
with open(sys.argv[1], "rb") as file, jax.set_mesh(mesh):
    program = jax.export.deserialize(bytearray(file.read()))
    x, y = (jax.device_put(np.ones(x.shape, x.dtype), jax.P()) for x in program.in_avals)
    print(program.call(x, y), "broadax" in sys.modules, "while" in program.mlir_module())
"""


@pytest.mark.slow
def test_each_process_lowers_the_same_bytes_and_an_export_runs_without_broadax(tmp_path):
    def run(script, seed):
        command, env = (sys.executable, "-c", script, tmp_path / "x"), {"PYTHONHASHSEED": seed}
        return subprocess.check_output(command, env=CPU_ONLY | env, text=True).split()

    assert run(LOWER, "1") == run(LOWER, "2")
    value, *rest = run(CALL, "3")
    assert (float(value), rest) == (pytest.approx(212 * np.log(188)), ["False", "True"])
