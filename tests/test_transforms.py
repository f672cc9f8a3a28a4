"""JAX's transforms and contexts, around and inside `fast`, `precise` and `watch`.

Each probe takes `inside` and `around`. One is our wrapper, and the other changes nothing.
What the probe observes must be what it observes of stock JAX.
"""

import collections
import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify, jet, sparse
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core
from jax.interpreters import mlir

import broadax as bx
from tests.oracles import BF16, normal, scratch, wide
from tests.tiling.cases import X, Y, assert_same, density, distances, points

pytestmark = pytest.mark.usefixtures("default_promotion")


def same(fn):
    return fn


WRAPPERS = {
    "fast": functools.partial(bx.fast, max_bytes=4096),
    "fast, with nothing to tile": bx.fast,
    "precise": functools.partial(bx.precise, forward=True),
    "watch": bx.watch("record"),
}
PROBES = {}


def probe(fn):
    PROBES[fn.__name__] = fn
    return fn


def lowered(fn, *args, **options):
    return jax.jit(fn).lower(*args).as_text(**options)


# checkify


def checked(fn, errors, *args):
    def run(inside, around):
        results = []
        for call in same, jax.jit:
            error, _ = call(around(checkify.checkify(inside(fn), errors)))(*args)
            results.append(error.get())
        return results

    return run


def asserting(x, y):
    checkify.check(distances(x, y).min() > 9, "too close: {}", x[0, 0])
    return density(x, y)


def unread(x, y):
    jnp.log(x[:, None] - y)
    return density(x, y)


def looping(x, y):
    return lax.scan(lambda total, s: (total + jnp.sqrt(distances(x, y) - s).sum(), s), 0.0, x[:, 0])


CHECKS = {
    "a NaN": (lambda x, y: jnp.log(x[:, None] - y).sum(), checkify.float_checks),
    "no NaN": (density, checkify.all_checks),
    "a NaN that is not read": (unread, checkify.nan_checks),
    "a NaN in a loop": (looping, checkify.nan_checks),
    "a NaN in a gradient": (
        jax.grad(lambda x, y: jnp.sqrt(distances(x, x)).sum()),
        checkify.nan_checks,
    ),
    "an index": (lambda x, y: x[distances(x, y).argmin(0) + 100], checkify.index_checks),
    "a division": (lambda x, y: (1 / distances(x, x)).sum(), checkify.div_checks),
    "a user's check": (asserting, checkify.user_checks),
    "a narrow sum": (
        lambda x, y: lax.reduce_sum(x.astype(BF16) * np.inf, (0,)),
        checkify.nan_checks,
    ),
}
PROBES |= {f"checkify, {name}": checked(*case, X, Y) for name, case in CHECKS.items()}


# Checkpoint policies

POLICIES = {
    name: getattr(jax.checkpoint_policies, name)
    for name in (
        "everything_saveable",
        "nothing_saveable",
        "dots_saveable",
        "dots_with_no_batch_dims_saveable",
    )
} | {
    name: getattr(jax.checkpoint_policies, name)("first")
    for name in (
        "save_only_these_names",
        "save_any_names_but_these",
        "save_anything_except_these_names",
    )
}
POLICIES["save_from_both_policies"] = jax.checkpoint_policies.save_from_both_policies(
    POLICIES["save_only_these_names"], POLICIES["dots_with_no_batch_dims_saveable"]
)
POLICIES["offload_dot_with_no_batch_dims"] = jax.checkpoint_policies.offload_dot_with_no_batch_dims(
    "device", "pinned_host"
)
POLICIES["save_and_offload_only_these_names"] = (
    jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=["second"],
        names_which_can_be_offloaded=["first"],
        offload_src="device",
        offload_dst="pinned_host",
    )
)
POLICIES["none"] = None


def layers(w, x):
    hidden = jnp.sin(checkpoint_name(x @ w, "first"))
    return jnp.sin(checkpoint_name(hidden @ w, "second"))


def saved_by(policy, gradient_inside=False):
    def run(inside, around):
        def loss(block):
            return jax.grad(lambda w, x: (block(w, x) ** 2).sum())

        block = jax.checkpoint(inside(lambda w, x: layers(w, x)), policy=policy)
        gradient = around(loss(block)) if gradient_inside else loss(around(block))
        args = normal((6, 6)), normal((5, 6))
        text = jax.jit(gradient).trace(*args).lower(lowering_platforms=("tpu",)).as_text()
        counts = [text.count(word) for word in ("dot_general", "pinned_host")]
        return counts, None if counts[1] else jax.jit(gradient)(*args)

    return run


PROBES |= {f"checkpoint, {name}": saved_by(policy) for name, policy in POLICIES.items()}
PROBES["checkpoint, gradient inside"] = saved_by(POLICIES["dots_saveable"], gradient_inside=True)


# Contexts


def under(context, inside, around, fn):
    """`fn`, with a context that is entered between the two wrappers."""

    def entered(*args):
        with context():
            return inside(lambda *args: fn(*args))(*args)

    return around(entered)


def blamed(switch, fn):
    def run(inside, around):
        found = []
        for call in same, jax.jit:
            with switch(True), pytest.raises(FloatingPointError) as caught:
                around(call(inside(lambda x, y: fn(x, y))))(X, Y)
            found.append(re.search(r"encountered in (\w+)", str(caught.value))[1])
        return found

    return run


PROBES["debug_nans"] = blamed(jax.debug_nans, lambda x, y: jnp.log(x[:, None] - y).sum())
PROBES["debug_infs"] = blamed(jax.debug_infs, lambda x, y: jnp.exp(99 * distances(x, y)).sum())


def tiny_total(x, y):
    """It is lost in float32."""
    x, y = x.astype(np.float64), y.astype(np.float64)
    pairs = (1 + 1e-10 * distances(x, y)).sum() - len(x) * len(y)
    column = bx.sum_to_shape(1 + 1e-9 * x, (3,)) - len(x)
    return pairs.astype(np.float32), column.astype(np.float32), (1 + 1e-9 * x).sum(0) > len(x)


@probe
def x64_for_a_few_lines(inside, around):
    fn = under(jax.enable_x64, inside, around, tiny_total)
    return fn(X, Y), jax.jit(fn)(X, Y), jax.jit(jax.vmap(fn, (0, None)))(X[None], Y)


@probe
def x64_while_tracing_only(inside, around):
    with jax.enable_x64():
        traced = jax.jit(around(jax.jit(inside(tiny_total)))).trace(X, Y)
    return traced.lower().compile()(X, Y)


@probe
def matmul_precision(inside, around):
    def fn(x, y):
        return jnp.exp(jnp.tile(x, 12) @ jnp.tile(y, 12).T / 36).sum()  # too wide for a sweep

    found = []
    for precision in "bfloat16", "tensorfloat32", "highest", "BF16_BF16_F32":
        context = functools.partial(jax.default_matmul_precision, precision)
        text = lowered(under(context, inside, around, jax.grad(fn)), X, Y)
        found.append(sorted(set(re.findall(r"precision = \[.*?\]|lhs_precision_type = \w+", text))))
    return found


@probe
def named_scope(inside, around):
    @jax.jit
    def kernel(x, y):
        with jax.named_scope("inner"):
            return jnp.exp(-distances(x, y))

    fn = under(lambda: jax.named_scope("outer"), inside, around, lambda x, y: kernel(x, y).sum())
    text = jax.jit(fn).lower(X, Y).compile().as_text()
    (name,) = set(re.findall(r'exponential\(.*op_name="(.*?)"', text))
    return [part for part in name.split("/") if part in ("outer", "jit(kernel)", "inner", "exp")]


@probe
def source_lines(inside, around):
    def fn(x, y):
        return jnp.cos(distances(x, y)).sum()

    text = lowered(around(jax.jit(inside(fn))), X, Y, debug_info=True)
    lines = [(f.__code__.co_filename, f.__code__.co_firstlineno + 1) for f in (fn, distances)]
    return [f'"{file}":{line}:' in text for file, line in lines]


@probe
def xla_metadata(inside, around):
    def fn(x, y):
        d = distances(x, y)
        with set_xla_metadata(inner="1"):
            d = jnp.cos(d)
        return jnp.sin(d).sum()

    text = lowered(under(lambda: set_xla_metadata(outer="1"), inside, around, fn), X, Y)
    found = collections.defaultdict(set)
    for name, rest in re.findall(r"stablehlo\.(cosine|sine)(.*)", text):
        found[name] |= set(re.findall("inner|outer", rest))
    return {name: sorted(keys) for name, keys in found.items()}


# Transforms


@probe
def custom_vmap(inside, around):
    fn = jax.custom_batching.custom_vmap(inside(density))
    fn.def_vmap(lambda size, mapped, xs, y: (xs.sum((1, 2)), True))
    held = inside(lambda x, y: fn(x, y) + density(x, y))
    xs = jnp.stack([X, -X])
    return around(fn)(X, Y), *(jax.vmap(f, (0, None))(xs, Y) for f in (around(fn), held))


@probe
def export(inside, around):
    exported = jax.export.export(jax.jit(inside(lambda x, y: density(x, y))))(X, Y)
    loaded = around(jax.export.deserialize(exported.serialize(vjp_order=1)).call)
    return loaded(X, Y), jax.grad(loaded)(X, Y)


@probe
def donation(inside, around):
    """Where it is given up, a warning has to say so."""
    step = around(jax.jit(inside(lambda x, y: x - jax.grad(density)(x, y)), donate_argnums=0))
    x = X + 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = step(x, Y)
    return result, x.is_deleted() != any("cannot donate" in str(w.message) for w in caught)


@probe
def primitives_with_the_names_of_jaxs(inside, around):
    def foreign(name):
        primitive = core.Primitive(name)
        primitive.def_impl(jnp.flipud)
        primitive.def_abstract_eval(lambda x: x)
        mlir.register_lowering(primitive, mlir.lower_fun(jnp.flipud, multiple_results=False))
        return lambda x, y: primitive.bind(distances(x, y).astype(BF16)).max(1)

    names = "square", "reduce_sum", "jit", "scan", "broadcast_in_dim", "broadax_fast"
    return [around(jax.jit(inside(foreign(name))))(X.round(), Y.round()) for name in names]


def assert_alike(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        if isinstance(b, jax.Array):
            assert_same(a, b, 1e-4)
        else:
            assert a == b


@functools.cache
def of_stock(name):
    return PROBES[name](same, same)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", PROBES)
@pytest.mark.slow
def test_as_stock_jax(name, wrapper):
    assert_alike(PROBES[name](WRAPPERS[wrapper], same), of_stock(name))
    assert_alike(PROBES[name](same, WRAPPERS[wrapper]), of_stock(name))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("policy", ["dots_saveable", "save_only_these_names", "none"])
@pytest.mark.slow
def test_policies_with_the_upgrade_flags_on(policy, wrapper, upgraded):
    run = saved_by(POLICIES[policy])
    expected = run(same, same)
    assert_alike(run(WRAPPERS[wrapper], same), expected)
    assert_alike(run(same, WRAPPERS[wrapper]), expected)


@pytest.mark.slow
def test_the_probes_observe_something():
    assert [name for name in CHECKS if None in of_stock(f"checkify, {name}")] == ["no NaN"]
    assert len({tuple(of_stock(f"checkpoint, {name}")[0]) for name in POLICIES}) >= 4
    assert of_stock("debug_nans") == ["log", "log"]
    assert wide(of_stock("x64_for_a_few_lines")[0][0]) > 0
    assert len(set(map(tuple, of_stock("matmul_precision")))) == 4
    assert of_stock("named_scope") == ["outer", "jit(kernel)", "inner", "exp"]
    assert of_stock("source_lines") == [True, True]
    assert of_stock("xla_metadata") == {"cosine": ["inner", "outer"], "sine": ["outer"]}


@pytest.mark.parametrize("wrap", [WRAPPERS["fast"], bx.precise])
def test_debug_nans_blames_what_stock_jax_does(wrap):
    """Not the NaN that `var` holds on purpose, and not the reader of a custom rule's NaN."""
    rooted = jax.custom_jvp(jax.jit(lambda x: jnp.sqrt(x) + 1))
    rooted.defjvps(lambda tangent, result, x: tangent)
    run = blamed(jax.debug_nans, lambda x, y: rooted(x[:, None] - y.var(0)).sum())
    assert run(wrap, same) == run(same, wrap) == ["sqrt", "sqrt"]


def test_debug_nans_blames_an_operation_of_the_backward_pass():
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="encountered in mul"):
        jax.grad(bx.fast(lambda x: jnp.sqrt(distances(x, x)).sum()))(X)


def test_checked_pairs_are_still_tiled():
    fn = checkify.checkify(bx.fast(jax.grad(density)), checkify.float_checks)
    assert scratch(fn, points(20_000), points(20_000)) < 2**27


@pytest.mark.parametrize("policy", ["everything_saveable", "dots_saveable"])
def test_a_policy_does_not_store_pairs_that_are_over_the_bound(policy):
    def loss(x, y):
        return jax.nn.logsumexp(jnp.tile(x, 3) @ jnp.tile(y, 3).T, 0).sum()

    fn = jax.checkpoint(bx.fast(loss), policy=POLICIES[policy])
    assert scratch(jax.grad(fn), points(30_000), points(30_000)) < 2**27


def test_interpreters_with_their_own_tables_name_what_they_lack():
    fn = bx.fast(lambda x: (2 * x).sum())
    with pytest.raises(KeyError, match="broadax_fast"):
        jet.jet(fn, (X,), ((X,),))
    with pytest.raises(NotImplementedError, match="broadax_fast"):
        sparse.sparsify(fn)(sparse.BCOO.fromdense(X))
