"""The verdict, overflows, and the tables."""

import inspect
import math
import re
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import broadax as bx
from tests.oracles import BF16, EXPLICIT, normal, pullback, put
from tests.precision.cases import BIAS, TERMS, add, rows, through

pytestmark = pytest.mark.usefixtures("default_promotion")

F16 = jnp.float16
gradient = through(add)


def verdict(fn, *args):
    return str(bx.measure(fn, *args)).splitlines()[0]


def segments(x):
    return jax.ops.segment_sum(x, jnp.arange(len(x)) % 2, 2)


def cancelling(x):
    return jnp.exp(x / 64) - 1


def line_of(fn, offset=1):
    return inspect.getsourcelines(fn)[1] + offset


def test_precise_removes_the_error():
    assert re.fullmatch(r"`precise` removes 9\d(\.\d)?% .*", verdict(gradient, BIAS, TERMS))


def test_forward_is_needed():
    assert verdict(segments, rows(TERMS)).startswith("`forward=True` is needed")


def test_forward_is_needed_although_precise_helps():
    def fn(bias, g):
        return gradient(bias, g), segments(rows(g)[:4096])

    assert verdict(fn, BIAS, TERMS).startswith("`forward=True` is needed")


def test_no_accumulation_is_to_blame_although_there_are_some():
    def fn(bias, g):
        return cancelling(g), gradient(bias, g[:1, :1, :4])

    measured = bx.measure(fn, BIAS, TERMS)
    assert measured.sites
    assert str(measured).startswith("The error comes from rounding that no accumulation causes")


def test_a_gain_beside_a_larger_error_is_mentioned():
    def fn(bias, g):
        return cancelling(g / 8) * 1e9, gradient(bias, g[:2])

    first, second, *_ = str(bx.measure(fn, BIAS, TERMS)).splitlines()
    assert "no accumulation causes" in first
    assert second.startswith("`precise` does halve the error of 1 output; that of [1]")


def test_what_precise_leaves_is_mentioned():
    first, second, *_ = str(
        bx.measure(lambda b, g: (cancelling(g), gradient(b, g)), BIAS, TERMS)
    ).splitlines()
    assert first.startswith("`precise` removes")
    assert second.startswith("No accumulation causes the")


def test_a_gradient_that_is_zero_but_for_rounding_does_not_decide():
    def loss(params, x):
        logits = x @ params["w"] + params["shift"]
        return jax.nn.log_softmax(logits)[:, 0].astype(jnp.float32).mean()

    params = {"w": normal((8, 5), BF16), "shift": BF16(0.5)}
    measured = bx.measure(jax.grad(loss), params, normal((64, 8), BF16))
    assert measured.outputs[0].error > 100
    assert "['shift']" not in str(measured).splitlines()[0]
    assert re.search(r"Set aside: 1 output.*\['shift'\]", str(measured), re.S)
    assert [output.negligible for output in measured.outputs] == [True, False]
    assert measured.error == measured.outputs[1].error


def test_the_verdict_and_the_errors_of_all_together_are_attributes():
    def loss(params, x):
        return ((x + params["bias"]) * params["scale"]).astype(jnp.float32).sum()

    params, x = {"bias": jnp.ones(3, BF16), "scale": jnp.ones(3, BF16)}, normal((4096, 3), BF16) + 2
    measured = bx.measure(jax.grad(loss), params, x)
    assert measured.verdict == str(measured).splitlines()[0]
    exact = jax.grad(loss)(*jax.tree.map(lambda a: a.astype(jnp.float32), (params, x)))
    exact = jnp.concatenate(jax.tree.leaves(exact))
    for error, wrap in ((measured.error, jax.jit), (measured.precise_error, bx.precise)):
        got = jnp.concatenate(jax.tree.leaves(jax.jit(wrap(jax.grad(loss)))(params, x)))
        assert jnp.isclose(error, jnp.linalg.norm(got - exact) / jnp.linalg.norm(exact), 1e-2)
    assert measured.error > 2 * measured.precise_error


def test_a_weights_gradient_across_devices_names_its_remedy():
    def fn(w, x):
        return pullback(lambda w: jnp.ones_like(x) @ w.astype(BF16), w, x)

    half = normal((64, 8), BF16) + 4
    x = jnp.concatenate([half, normal((64, 8), BF16, 1) / 8 - half])
    with jax.set_mesh(EXPLICIT):
        assert '"matmul"' in verdict(fn, put(normal((8, 8)), EXPLICIT), put(x, EXPLICIT, "a"))


def classifier(logits):
    return -jax.nn.log_softmax(logits).sum()


LOGITS = normal((2, 70_000), F16) / 1000


def test_a_float16_log_softmax_overflows_with_or_without_precise():
    measured = bx.measure(jax.value_and_grad(classifier), LOGITS)
    site = measured.sites[0]
    assert [output.error for output in measured.outputs] == [site.error] * 2 == [math.inf] * 2
    assert (site.filename, site.lineno, site.terms) == (__file__, line_of(classifier), 70_000)
    first = str(measured).splitlines()[0]
    assert first.startswith(f"An overflow of float16 in a sum at test_report.py:{site.lineno} ")
    assert "with or without `precise`" in first


def test_a_finite_but_wrong_result_is_no_cure():
    assert "with `precise` the error is still" in verdict(jax.grad(classifier), LOGITS)


def test_an_overflow_that_nothing_reads_is_not_blamed():
    measured = bx.measure(jax.grad(lambda x: jnp.sum(x * x)), normal((70_000,), F16) * 3)
    assert measured.sites[0].error == math.inf
    assert "overflow" not in str(measured)


def test_only_the_site_where_an_overflow_starts_is_infinite():
    def fn(x):
        first = lax.reduce_sum(x, (0,))
        return lax.reduce_sum(first, (0,))

    first, second = bx.measure(fn, jnp.abs(normal((64, 4), F16)) * 9000).sites
    assert (first.lineno, first.error) == (line_of(fn), math.inf)
    assert second.error == 0


def test_a_float32_sum_that_fits_its_cast_is_no_site():
    assert bx.measure(jnp.sum, normal((4096,), F16)).sites == []


def test_an_overflow_that_precise_removes():
    def fn(bias, g):
        return pullback(lambda b: jnp.zeros_like(g) + b.astype(F16), bias, g)

    g = jnp.abs(normal((256, 4), F16)) * 1000
    assert "; `precise` removes it" in verdict(fn, jnp.zeros(4), g)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda x: lax.map(jax.jit(f), x)])
def test_an_overflow_outside_any_sum_is_found_behind_a_harmless_one(wrap):
    def fn(x):
        harmless = 1 / (1 + jnp.exp(x * 20))
        masked = jnp.exp(jnp.where(x > 0, x, -jnp.inf))
        large = jnp.square(x * 200)
        return harmless + masked + large / 1000

    assert f"`square` at test_report.py:{line_of(fn, 3)} " in verdict(
        wrap(fn), normal((4, 64), F16)
    )


def test_an_overflow_behind_finite_outputs():
    def normalized(x):
        return x * lax.rsqrt(jnp.mean(x * x))

    text = str(bx.measure(normalized, normal((64,), F16) * 300))
    assert f"float16 in `mul` at test_report.py:{line_of(normalized)} leaves the outputs" in text


def test_a_sum_that_overflows_is_named_even_if_little_comes_of_it():
    fn = jax.grad(lambda logits: jax.nn.log_softmax(logits)[0])
    measured = bx.measure(fn, LOGITS[0])
    assert measured.outputs[0].error < 0.01
    assert str(measured).startswith("An overflow of float16 in a sum at test_report.py")


@pytest.mark.slow
def test_the_table_is_short_and_has_the_worst_first():
    def fn(biases, g):
        return [gradient(b, g if i == 77 else g[:1, :1, :4]) for i, b in enumerate(biases)]

    measured = bx.measure(fn, [BIAS] * 120, TERMS)
    lines = str(measured).splitlines()
    assert len(measured.outputs) == len(measured.sites) == 120
    assert len(lines) < 25
    assert lines[4].endswith("[77]")
    assert "not shown: 110 outputs" in str(measured)
    assert re.search(r"sum, backward +32,768 +120 +cases.py", lines[-1])
    errors = [site.error for site in measured.sites]
    assert errors == sorted(errors, reverse=True)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_the_users_text_is_escaped():
    def fn(bias, g):
        return {"<script>": gradient(bias, g), "&amp;": lax.reduce_sum(g, (0,))}

    def marked(x):
        return "<img>" and lax.reduce_sum(x, (0,))

    page = Page(bx.measure(fn, BIAS, TERMS)._repr_html_() + bx.measure(marked, TERMS)._repr_html_())
    assert page.tags == {"code", "div", "span", "table", "tr", "th", "td"}
    assert all(text in page.text for text in ("<script>", "&amp;", "<img>"))


def test_bars_are_on_a_log_scale_before_and_after_precise():
    measured = bx.measure(gradient, BIAS, TERMS)
    widths = [int(n) for n in re.findall(r"height:6px[^>]*width:(\d+)px", measured._repr_html_())]
    (output,), (site,) = measured.outputs, measured.sites
    errors = output.error, output.precise_error, site.error
    assert widths == [pytest.approx(48 * math.log10(e / 1e-5), abs=1) for e in errors]
