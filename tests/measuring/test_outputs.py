"""What `measure` takes, what it leaves alone, and what it compares with."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.experimental import io_callback

import broadax as bx
from tests.oracles import BF16, error, examples, normal, wide
from tests.precision.cases import BIAS, TERMS, add, rows, through
from tests.precision.zoo import MODELS

pytestmark = pytest.mark.usefixtures("default_promotion")

X = normal((64, 8), BF16)
EXACT = wide(rows(TERMS)).sum(0)
gradient = through(add)


def close(value):
    return pytest.approx(value, rel=1e-3, abs=1e-6)


def only(measurement):
    (output,) = measurement.outputs
    return output


@examples(8)
@given(
    st.sampled_from([BF16, jnp.float16]),
    st.lists(st.integers(1, 20), min_size=1, max_size=3).map(tuple),
    st.integers(0, 99),
)
def test_errors_are_those_of_float64_by_hand(dtype, shape, seed):
    x, bias = normal((*shape, 3), dtype, seed), normal((3,), dtype, seed + 1)
    fn = jax.grad(lambda bias, x: jnp.sin(x * bias).astype(jnp.float32).sum())
    exact = (np.cos(wide(x) * wide(bias)) * wide(x)).reshape(-1, 3).sum(0)
    output = only(bx.measure(fn, bias, x))
    with jax.allow_f16_reductions(True):
        assert output.error == close(error(jax.jit(fn)(bias, x), exact))
    assert output.precise_error == close(error(bx.precise(fn)(bias, x), exact))


@pytest.mark.parametrize("name", ["linen cnn", "equinox transformer"])
@pytest.mark.slow
def test_the_reference_is_the_model_built_in_float32(name):
    (fn, args), (fn32, args32) = MODELS[name](BF16), MODELS[name](jnp.float32)
    compiled = bx.precise(fn, kinds=[])
    got, exact = jax.tree.leaves_with_path(compiled(*args)), bx.precise(fn32, kinds=[])(*args32)
    outputs = bx.measure(fn, *args).outputs
    assert [output.path for output in outputs] == [jax.tree_util.keystr(path) for path, _ in got]
    for output, (_, x), y in zip(outputs, got, jax.tree.leaves(exact), strict=True):
        assert output.error == pytest.approx(error(x, y), rel=0.05)


def test_only_floats_are_listed_in_the_order_of_the_result():
    def fn(x, *, scale, name):
        y = x * scale
        return {
            "b": y,
            "a": [x.argmax(), name, y, None, x, 2.0],
            "c": lax.complex(*[y.astype("f4")] * 2),
        }

    outputs = bx.measure(fn, X, scale=3, name="text").outputs
    assert [output.path for output in outputs] == ["['a'][2]", "['a'][4]", "['b']", "['c']"]
    assert outputs[0].error == outputs[2].error == close(error(X * 3, wide(X) * 3))
    assert outputs[1].error == 0


def test_a_float32_program_has_no_error():
    measured = bx.measure(gradient, BIAS.astype(jnp.float32), TERMS.astype(jnp.float32))
    assert (only(measured).error, only(measured).precise_error, measured.sites) == (0, 0, [])
    assert measured.device == jax.devices()[0].device_kind
    assert str(measured).startswith("No error")


def test_float64_stays_float64():
    with jax.enable_x64(True):
        x = normal((8,), np.float64) * 1e200
        outputs = bx.measure(lambda x, y: (x / 3, x * (y[0] / 3).astype(x.dtype)), x, X).outputs
    assert outputs[0].error == 0
    assert outputs[1].error < 0.004


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float16, BF16])
def test_a_cast_down_is_an_error(dtype):
    x = normal((256,))
    assert only(bx.measure(lambda x: x.astype(dtype), x)).error == close(error(x.astype(dtype), x))


def test_empty_and_zero_outputs():
    outputs = bx.measure(lambda x: (x[:0] * 2, x * 0, jnp.ones(3, BF16), BF16(2)), X).outputs
    assert [output.error for output in outputs] == [0] * 4


def test_a_mask_is_no_overflow_and_a_nan_is_not_hidden():
    measured = bx.measure(lambda x: (jnp.where(x > 0, x * 3, -jnp.inf), jnp.log(-1 - x * x)), X)
    masked, undefined = measured.outputs
    assert masked.error == close(error((X * 3)[X > 0], wide(X)[X > 0] * 3))
    assert math.isnan(undefined.error)
    assert "not finite in float32 either" in str(measured)


DRAWS = {
    "normal": lambda key: jax.random.normal(key, (512,), BF16),
    "uniform": lambda key: jax.random.uniform(key, (512,), jnp.float16),
    "gumbel": lambda key: jax.random.gumbel(key, (512,), BF16),
    "bernoulli": lambda key: jax.random.bernoulli(key, BF16(0.5), (512,)).astype(BF16),
    "truncated": lambda key: jax.random.truncated_normal(key, -2, 2, (512,), BF16),
    "in a loop": lambda key: lax.map(DRAWS["normal"], jax.random.split(key)),
    "under vmap and jit": lambda key: jax.vmap(jax.jit(DRAWS["normal"]))(jax.random.split(key)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_reference_draws_the_same_numbers(name):
    assert only(bx.measure(DRAWS[name], jax.random.PRNGKey(0))).error == 0


def test_a_jit_that_takes_a_key_is_no_sampler():
    fn = jax.jit(
        lambda key, x: lax.reduce_sum(x + jax.random.uniform(key, x.shape, BF16), (0, 1, 2))
    )
    assert only(bx.measure(fn, jax.random.key(0), TERMS)).error > 0.5


def test_bits_keep_their_meaning():
    def negated(x):
        bits = lax.bitcast_convert_type(x, jnp.uint16)
        return lax.bitcast_convert_type(bits ^ 0x8000, BF16)

    assert only(bx.measure(negated, X)).error == 0


def test_the_rounding_that_checkpoint_adds_is_not_in_the_reference():
    policy = jax.checkpoint_policies.everything_saveable
    loss = lambda x: jnp.sin(jnp.exp(jnp.sin(x))).sum()  # noqa: E731
    fn = jax.grad(jax.checkpoint(loss, policy=policy))
    exact = jax.grad(loss)(X.astype(jnp.float32))
    assert only(bx.measure(fn, X)).error == close(error(jax.jit(fn)(X), exact))


OTHERS = {
    "sort and top_k": lambda x: lax.top_k(jnp.sort(x, 0) * 3, 2)[0],
    "a general reduce": lambda x: lax.reduce(x, np.array(1, x.dtype), lambda a, b: a * b * 1, (1,)),
    "scatter-max": lambda x: x.at[jnp.arange(64) % 3].max(x * 3),
    "pad and gather": lambda x: (
        jnp.pad(x * 3, 1, constant_values=2).at[jnp.arange(99)].get(mode="fill", fill_value=1)
    ),
    "attention": lambda x: jax.nn.dot_product_attention(*[x[:, None]] * 3, is_causal=True),
    "iota": lambda x: x * lax.iota(x.dtype, 8) + jnp.empty_like(x) * 0,
    "windows": lambda x: bx.fold(bx.sliding_window_view(x * 3, 4, 0), x.shape, 0),
    "broadcasts": lambda x: bx.sum_to_shape(bx.broadcast_to(x * 3, (5, 64, 8)), (8,)),
    "a constant in a jit": jax.jit(lambda x: x * np.linspace(1, 8, 8).astype(x.dtype)),
    "special functions": lambda x: (
        jax.nn.gelu(x, False) + lax.lgamma(x * x + 1) + lax.cumlogsumexp(x)
    ),
    "gradients of those": jax.grad(
        lambda x: (jnp.tanh(x) * jnp.arcsin(x / 8) + x.cumprod(1)).sum()
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_the_reference_of_other_operations(name):
    fn = jax.jit(OTHERS[name])
    measured = bx.measure(fn, X)
    assert only(measured).error == pytest.approx(error(fn(X), fn(X.astype("f4"))), rel=0.1)
    assert "its own dtypes" not in str(measured)


def test_a_callback_keeps_its_dtypes_and_the_report_says_so():
    def on_host(x):
        assert x.dtype == BF16
        return x

    measured = bx.measure(lambda x: jax.pure_callback(on_host, X, x) * 3, X)
    assert only(measured).error == close(error(X * 3, wide(X) * 3))
    assert str(measured).splitlines()[0].endswith("Errors inside `pure_callback` are not seen.")


def test_a_whole_step_keeps_its_donated_arguments():
    optimizer = optax.sgd(1.0, momentum=0.9)

    @jax.jit(donate_argnums=(0, 1))
    def step(bias, state, g):
        updates, state = optimizer.update(gradient(bias, g), state)
        return optax.apply_updates(bias, updates), state

    bias = BIAS.copy()
    state = optimizer.init(bias)
    measured = bx.measure(step, bias, state, TERMS)
    assert [output.path for output in measured.outputs] == ["[0]", "[1][0].trace"]
    assert all(output.precise_error < 0.004 < output.error for output in measured.outputs)
    assert not bias.any()
    assert not state[0].trace.any()


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX refuses to trace such a jit")
def test_compiler_options_are_kept():
    def fn(x):
        return x.astype(BF16).astype(jnp.float32)

    x = normal((256,))
    for excess in (True, False):
        compiled = jax.jit(fn, compiler_options={"xla_allow_excess_precision": excess})
        assert only(bx.measure(compiled, x)).error == close(error(compiled(x), x))


def test_writes_into_containers_are_measured_and_not_kept():
    def step(state, g):
        state["total"] = gradient(state["bias"], g)

    state = {"bias": BIAS}
    measured = bx.measure(step, state, g=TERMS)
    assert (measured.outputs, list(state)) == ([], ["bias"])
    assert "args[0]['total']" in str(measured)
    assert str(measured).startswith("`precise` removes")


@pytest.mark.parametrize("closed_over", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_refs_are_left_as_they_were(closed_over, wrap):
    total = jax.new_ref(BIAS + 1)

    def fn(ref):
        def step(row):
            ref[...] += row

        lax.map(step, rows(TERMS))

    measured = bx.measure(wrap(lambda: fn(total))) if closed_over else bx.measure(wrap(fn), total)
    np.testing.assert_array_equal(total[...], BIAS + 1)
    fn(total)
    assert measured.sites[0].error == close(error(total[...], EXACT + 1))
    assert ("closes over" if closed_over else "args[0]") in str(measured)


@pytest.mark.parametrize("ordered", [False, True])
def test_prints_and_debug_callbacks_run_once(ordered, capsys):
    calls = []

    def step(g):
        jax.debug.print("step", ordered=ordered)
        jax.debug.callback(calls.append, g[0, 0, 0, 0])
        return gradient(BIAS, g)

    measured = bx.measure(lambda g: lax.map(step, g[None]), TERMS)
    jax.effects_barrier()
    assert (capsys.readouterr().out, len(calls)) == ("step\n", 1)
    assert only(measured).precise_error < 0.004 < measured.sites[0].error


def test_other_effects_are_refused_before_anything_runs():
    calls = []

    def fn(x):
        io_callback(calls.append, None, x)
        return x * 2

    with pytest.raises(ValueError, match=r"repeat the effect of `io_callback` at .*outputs.py:\d+"):
        bx.measure(jax.jit(fn), X)
    assert not calls


def test_bad_input():
    with pytest.raises(TypeError, match="measure"):
        bx.measure(X)
    with pytest.raises(TypeError, match="needs real arrays, not a ShapeDtypeStruct"):
        bx.measure(jnp.sin, jax.ShapeDtypeStruct((3,), BF16))
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda x: bx.measure(jnp.sin, x))(X)
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda x: bx.measure(lambda: jnp.sin(x)))(X)
    with pytest.raises(ValueError, match="returns or writes a float array"):
        bx.measure(jnp.argmax, X)
    with pytest.raises(jax.errors.TracerBoolConversionError, match="measure traces its function"):
        bx.measure(lambda x: x if x.sum() > 0 else -x, X)


def test_a_measurement_holds_plain_data():
    measured = bx.measure(gradient, BIAS, TERMS)
    again = pickle.loads(pickle.dumps(measured))
    assert (again, str(again)) == (measured, str(measured))
    assert {type(only(measured).error), type(measured.sites[0].error)} == {float}
