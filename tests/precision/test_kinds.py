"""Each kind of accumulation: stock JAX gets it wrong, `precise` right, and `audit` agrees."""

import inspect
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax.sharding import PartitionSpec as P

import broadax as bx
from broadax._jaxpr.calls import read_call
from broadax._precision.kinds import KINDS, find_sites
from tests.oracles import AUTO, BF16, EXPLICIT, collectives, error, normal, pullback, put, wide
from tests.precision import cases
from tests.precision.cases import BIAS, CASES, TERMS, add, one_gradient, rows, through

pytestmark = pytest.mark.usefixtures("default_promotion")

ON_CPU = jax.default_backend() == "cpu"
ONE_ROUNDING = 2**-8


def findings(fn, *args):
    return [f for f in bx.audit(fn, *args).findings if f.rule == "low-precision-sum"]


def text(fn, *args):
    return str(jax.make_jaxpr(fn)(*args))


def dtypes(names, fn, *args):
    """Those of the results of the operations with these names."""
    ops = read_call(fn, args, {}).ops
    return {value.dtype.name for op in ops if op.name in names.split() for value in op.results}


def check(fn):
    exact = jax.jit(fn)(BIAS.astype(jnp.float32), TERMS.astype(jnp.float32))
    if ON_CPU:  # other backends widen some sums on their own
        assert error(jax.jit(fn)(BIAS, TERMS), exact) > 1.5 * ONE_ROUNDING
    with jax.enable_checks(True):
        got = jax.jit(bx.precise(fn))(BIAS, TERMS)
    assert got.dtype == BF16
    assert error(got, exact) < ONE_ROUNDING
    assert findings(fn, BIAS, TERMS)
    assert not findings(bx.precise(fn), BIAS, TERMS)
    return got


@pytest.mark.parametrize("name", CASES)
def test_it_is_rounded_once_by_its_own_kind_alone(name):
    fn, kind = CASES[name], name.split(":")[0]
    got = check(fn)
    np.testing.assert_array_equal(bx.precise(jax.jit(fn), kinds=[kind])(BIAS, TERMS), got)
    assert findings(bx.precise(fn, kinds=set(KINDS) - {kind}), BIAS, TERMS)


@pytest.mark.parametrize("name", CASES)
def test_idempotent_and_float32_is_left_alone(name):
    once = bx.precise(CASES[name])
    assert text(bx.precise(once), BIAS, TERMS) == text(once, BIAS, TERMS)
    args = BIAS.astype(jnp.float32), TERMS.astype(jnp.float32)
    everything = bx.precise(CASES[name], forward=True, kinds=KINDS)
    assert text(everything, *args) == text(CASES[name], *args)


@pytest.mark.parametrize("name", [n for n in cases.SUMS if "checkpoint" in n or "custom" in n])
def test_with_the_upgrade_flags_on(name, upgraded):
    check(lambda *args: cases.SUMS[name](*args))


@pytest.mark.parametrize("name", [n for n in CASES if "ref" not in n])
def test_under_vmap(name):
    fn = bx.precise(CASES[name])
    got = jax.jit(jax.vmap(fn, (None, 0)))(BIAS, jnp.stack([TERMS, TERMS]))
    assert error(got[1], fn(BIAS, TERMS)) < ONE_ROUNDING


@pytest.mark.parametrize("name", [n for n in CASES if not re.search("ties|inside (custom|wh)", n)])
def test_a_sum_that_is_next_cast_to_float32_is_not_rounded(name):
    exact = jax.jit(CASES[name])(BIAS.astype(jnp.float32), TERMS.astype(jnp.float32))
    fn = bx.precise(lambda *args: CASES[name](*args).astype(jnp.float32))
    assert error(fn(BIAS, TERMS), exact) < 1e-5


@pytest.mark.parametrize(
    "layer",
    [
        lambda b, x: nn.Dense(1, dtype=jnp.float16).apply(
            {"params": {"kernel": jnp.ones((1, 1)), "bias": b}}, x
        ),
        lambda b, x: nn.Embed(1, 1, dtype=jnp.float16).apply(
            {"params": {"embedding": b[None]}}, x.astype(int)
        ),
        lambda b, x: bx.broadcast_like(b.astype(x.dtype), x),
        lambda b, x: cases.scanned(add)(b.astype(x.dtype), x),
        lambda b, x: jax.checkpoint(jax.jit(add))(b.astype(x.dtype) * 1, x),
    ],
    ids=["dense", "embedding", "broadax's own", "scan", "scaled"],
)
def test_float32_parameters_behind_a_float16_layer_do_not_overflow(layer):
    fn = jax.grad(lambda b, x: 1024 * layer(b, x).astype(jnp.float32).sum())
    args = jnp.zeros(1), jnp.zeros((128, 1), jnp.float16)
    assert fn(*args) == np.inf
    assert bx.precise(fn)(*args) == 131072


def test_more_ties_than_float16_can_count():
    fn, x = jax.grad(lambda x: x.max() * 1024), jnp.zeros(70_000, jnp.float16)
    assert abs(wide(fn(x)).sum() / 1024 - 1) > 0.5
    np.testing.assert_allclose(wide(bx.precise(fn)(x)).sum(), 1024, rtol=1e-3)


def test_forward_mode_keeps_its_count_of_ties():
    fn, zeros = lambda x: jax.jvp(lambda x: x.max((0, 1, 2)), (x,), (x + 1,)), TERMS * 0
    assert text(bx.precise(fn), zeros) == text(fn, zeros)


def test_a_ref_from_outside_collects_the_gradient():
    def fn(total, g):
        jax.vjp(lambda b: cases.scanned(add)(b, g), BIAS)[1].with_refs(total)(g)

    exact = wide(rows(TERMS)).sum(0) + 2048
    calls = [jax.jit(fn), bx.precise(fn), jax.jit(bx.precise(fn))]
    calls.append(lambda total, g: bx.precise(lambda g: fn(total, g))(g))
    totals = [jax.new_ref(BIAS + 2048) for _ in calls]
    for call, total in zip(calls, totals, strict=True):
        call(total, rows(TERMS))
    stock, *ours = (error(total[...], exact) for total in totals)
    assert max(ours) < ONE_ROUNDING < 0.5 < stock


def looped(step):
    return lambda b, g: lax.scan(lambda c, row: step(c, one_gradient(b, row)), b, rows(g))


def descent_in_a_ref(bias, g):
    ref = jax.new_ref(bias)

    def step(row):
        ref[...] -= one_gradient(row, ref[...])

    lax.map(step, rows(g))
    return ref[...]


NO_SUMS_OF_GRADIENTS = {
    "a moving average": looped(lambda c, g: (0.9 * c + g, None)),
    "a total that is read": looped(lambda c, g: (c + g, c)),
    "a total that is reset": looped(lambda c, g: (jnp.where(g > 2, 0, c + g), None)),
    "a total that is doubled": looped(lambda c, g: (c + c + g, None)),
    "a total that is subtracted": looped(lambda c, g: (g - c, None)),
    "descent": lambda b, g: lax.scan(lambda p, x: (p - one_gradient(x, p), None), b, rows(g)),
    "descent in a ref": descent_in_a_ref,
    "partial sums that are read": lambda b, g: list(
        itertools.accumulate(one_gradient(b, row) for row in rows(g)[:9])
    ),
    "a value used four times": through(lambda b, x: jnp.stack([b] * 4), lambda g: rows(g)[:4]),
    "indices that are unique": lambda b, g: g.at[jnp.arange(8)].add(g[:8], unique_indices=True),
    "one label for each row": lambda b, g: jax.grad(
        lambda x: jnp.take_along_axis(x, jnp.zeros((len(x), 1), int), 1).astype(float).sum()
    )(rows(g)),
}


@pytest.mark.parametrize("name", NO_SUMS_OF_GRADIENTS)
def test_what_is_no_long_sum_stays_as_it_was(name):
    fn = NO_SUMS_OF_GRADIENTS[name]
    assert text(bx.precise(fn, forward=True), BIAS, TERMS) == text(fn, BIAS, TERMS)


FORWARD = {
    "sum": lambda g: lax.reduce_sum(g, (0, 1, 2)),
    "scatter": lambda g: jax.ops.segment_sum(rows(g), jnp.arange(len(rows(g))) % 2, 2),
    "carry": lambda g: lax.scan(lambda c, x: (c + x, None), g[0, 0, 0], rows(g))[0],
    "reuse": lambda g: sum(cases.uneven(g)),
    "window": lambda g: lax.reduce_window(rows(g)[:600], 0.0, lax.add, (512, 1), (8, 1), "VALID"),
}


@pytest.mark.parametrize("kind", FORWARD)
def test_forward_sums_are_widened_only_on_request(kind):
    fn = FORWARD[kind]
    exact = fn(TERMS.astype(jnp.float32))
    assert not ON_CPU or error(jax.jit(fn)(TERMS), exact) > 1.5 * ONE_ROUNDING
    assert error(bx.precise(fn, forward=True, kinds=[kind])(TERMS), exact) < ONE_ROUNDING
    assert text(bx.precise(fn), TERMS) == text(fn, TERMS)
    assert not findings(fn, TERMS)


@pytest.mark.parametrize("flags", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_forward_sums_under_a_gradient_stay_as_they_were(wrap, flags, request):
    if flags:
        request.getfixturevalue("upgraded")
    fn = jax.value_and_grad(wrap(lambda x: jnp.sin(lax.reduce_sum(x * x, (0, 1, 2, 3)))))
    assert text(bx.precise(fn), TERMS) == text(fn, TERMS)


def unreduced(g):
    return lax.pcast(g, "a", to="unreduced")


ACROSS_DEVICES = {
    "psum": (False, lambda g: lax.psum(g, "a")),
    "psum_invariant": (True, lambda g: lax.pmean(g / 3, "a")),
    "reduce_scatter": (True, lambda g: lax.psum_scatter(g, "a", tiled=True)),
    "unreduced_psum": (True, lambda g: lax.psum(unreduced(g), "a")),
    "unreduced_reduce_scatter": (True, lambda g: lax.psum_scatter(unreduced(g), "a", tiled=True)),
}


@pytest.mark.parametrize("name", ACROSS_DEVICES)
def test_gradients_cross_devices_in_float32(name):
    check_vma, collect = ACROSS_DEVICES[name]

    def program(source):
        specs = {"in_specs": P("a"), "out_specs": P("a"), "check_vma": check_vma}
        return jax.shard_map(lambda x: collect(source(x)), **specs)

    fn, forward = program(lambda x: one_gradient(x, x)), program(lambda x: x)
    with jax.set_mesh(EXPLICIT):
        x = put(normal((8,), BF16), EXPLICIT, "a")
        assert dtypes(name, fn, x) == dtypes(name, bx.precise(forward), x) == {"bfloat16"}
        assert dtypes(name, bx.precise(fn, kinds=["collective"]), x) == {"float32"}
        assert dtypes(name, bx.precise(forward, forward=True), x) == {"float32"}
        assert error(bx.precise(fn)(x), fn(x.astype(jnp.float32))) < 2 * ONE_ROUNDING


def test_an_unreduced_gradient_is_resharded_in_float32():
    def fn(x):
        partial = lax.reduce_sum(one_gradient(x, x), (0,), out_sharding=P(unreduced={"a"}))
        return jax.reshard(partial, P())

    with jax.set_mesh(EXPLICIT):
        x = put(rows(TERMS), EXPLICIT, "a")
        assert dtypes("reshard", fn, x) == {"bfloat16"}
        assert dtypes("reshard", bx.precise(fn), x) == {"float32"}
        assert error(bx.precise(fn)(x), wide(x).sum(0)) < ONE_ROUNDING


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("check_vma", [None, True, False])
def test_meshes(mesh, check_vma):
    fn = add
    if check_vma is not None:
        specs = {"in_specs": (P("b"), P("a", None, None, "b")), "check_vma": check_vma}
        fn = jax.shard_map(add, mesh=mesh, out_specs=specs["in_specs"][1], **specs)
    args = put(BIAS, mesh, "b"), put(TERMS, mesh, "a", None, None, "b")
    with jax.set_mesh(mesh):
        stock, fixed = jax.jit(through(fn))(*args), bx.precise(through(fn))
        assert error(fixed(*args), wide(rows(TERMS)).sum(0)) < ONE_ROUNDING
        assert error(stock, wide(rows(TERMS)).sum(0)) > 0.1
        assert fixed(*args).sharding == stock.sharding
        assert collectives(fixed, *args) <= {"all-reduce"}
        assert not findings(fixed, *args)


MATMULS = {
    "dot_general": (jnp.matmul, (4, 4), (4096, 4)),
    "conv_general_dilated": (
        lambda x, w: lax.conv(x, w, (1,), "SAME"),
        (4, 4, 3),
        (64, 4, 64),
    ),
    "ragged_dot_general": (
        lambda x, w: lax.ragged_dot(x, w, jnp.array([1000, 3096])),
        (2, 4, 4),
        (4096, 4),
    ),
}


@pytest.mark.parametrize("name", MATMULS)
def test_a_weights_gradient_stays_float32_on_request(name):
    product, weight, batch = MATMULS[name]

    def fn(w, x):
        return pullback(lambda w: product(x, w.astype(x.dtype)), w, x)

    w, x = normal(weight), normal(batch, BF16)
    exact = fn(w, x.astype(jnp.float32))
    assert text(bx.precise(fn), w, x) == text(fn, w, x)
    fixed = bx.precise(fn, kinds=["matmul"])
    assert dtypes(name, fn, w, x) == {"bfloat16"}
    assert dtypes(name, fixed, w, x) == {"bfloat16", "float32"}  # forward, and backward
    assert error(fixed(w, x), exact) < 1e-5


def test_an_activations_gradient_is_no_weights():
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh((x @ w).astype(jnp.float32)).astype(BF16)
        return x.astype(jnp.float32).sum()

    args = [normal((4, 5), BF16), normal((5, 6), BF16)], normal((7, 4), BF16)
    sites = find_sites(read_call(jax.grad(loss), args, {}), ["matmul"])
    assert [(sorted(site.total.shape), site.terms) for site in sites] == [([5, 6], 7), ([4, 5], 7)]


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("sum: plain", 32768),
        ("scatter: index", 4096),
        ("carry: used twice", 65536),
        ("carry: while_loop", None),
        ("carry: with_refs", 32768),
        ("reuse: a Python loop", 96),
        ("window: average pooling", 512),
    ],
)
def test_a_site_knows_its_kind_terms_pass_and_line(name, terms):
    (site,) = find_sites(read_call(CASES[name], (BIAS, TERMS), {}), [name.split(":")[0]])[-1:]
    assert (site.terms, site.backward) == (terms, True)
    assert site.op.place()[0] == cases.__file__


def test_bad_kinds_are_refused_at_once():
    with pytest.raises(ValueError, match=r"unknown kind 'sums'.*'sum', 'scatter'.*'matmul'"):
        bx.precise(add, kinds=["carry", "sums"])
    with pytest.raises(TypeError, match=r"\['sum'\], not a string"):
        bx.precise(add, kinds="sum")


def test_where_16_bit_reductions_are_forbidden():
    with jax.allow_f16_reductions(False):
        with pytest.raises(ValueError, match="allow_f16_reductions"):
            through(add)(BIAS, TERMS)
        assert error(bx.precise(through(add))(BIAS, TERMS), wide(rows(TERMS)).sum(0)) < ONE_ROUNDING
        with pytest.raises(ValueError, match="allow_f16_reductions"):
            bx.precise(jax.jit(FORWARD["sum"]))(TERMS)


@pytest.mark.skipif(
    "reduction_order" not in inspect.signature(lax.reduce_sum).parameters, reason="needs jax 0.12"
)
def test_a_reduction_order_is_honoured():
    fn = bx.precise(lambda g: lax.reduce_sum(g, (0,), reduction_order="linear"), forward=True)
    (op,) = (op for op in read_call(fn, (TERMS,), {}).ops if "sum" in op.name)
    assert (op.results[0].dtype, repr(op.eqn.params["reduction_order"])) == (jnp.float32, "linear")
