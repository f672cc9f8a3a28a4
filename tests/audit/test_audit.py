import inspect
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import broadax as bx
from tests.audit import corpus
from tests.oracles import BF16

pytestmark = pytest.mark.usefixtures("default_promotion")

COLUMN, VECTOR = jnp.ones((4, 1)), jnp.ones(4)


def with_gradient(fn):
    total = lambda *args: jnp.sum(fn(*args).astype(jnp.float32))  # noqa: E731
    return lambda *args: jax.grad(total, range(len(args)), allow_int=True)(*args)


def outer(fn, *args):
    return [finding for finding in bx.audit(fn, *args).findings if finding.rule == "outer"]


def verdicts(name, fn):
    """The findings of each way to look at `fn`: audited or watched, and under each transform."""
    can_differentiate = "while" not in name and name != "BFGS"
    forms = [fn, jax.jit(fn), bx.precise(fn)] + [with_gradient(fn)] * (can_differentiate)
    for form in forms:
        findings = bx.audit(form, *corpus.arguments(fn)).findings
        yield [finding for finding in findings if finding.rule != "low-precision-sum"]
    values = corpus.values(fn)
    for form in (fn, jax.jit(fn).lower, *forms[3:]):
        with bx.watch("record") as report:
            form(*values)
        yield report.findings
    for outside in (jax.eval_shape, lambda f, *xs: jax.eval_shape(with_gradient(f), *xs)):
        if outside is jax.eval_shape or can_differentiate:
            yield watched_inside(outside, fn, values)


def watched_inside(transform, fn, values):
    findings = []

    def watched(*args):
        with bx.watch("record") as report:
            result = fn(*args)
        findings.extend(report.findings)
        return result

    transform(watched, *values)
    return findings


ACCIDENTS = {"outer": corpus.BUGGY, "misaligned": corpus.MISALIGNED}


@pytest.mark.parametrize(("rule", "name"), [(r, name) for r in ACCIDENTS for name in ACCIDENTS[r]])
def test_each_accident_is_found_once_on_its_own_line(rule, name):
    fn = ACCIDENTS[rule][name]
    lines, first = inspect.getsourcelines(fn)
    for way, findings in enumerate(verdicts(name, fn)):
        assert [finding.rule for finding in findings] == [rule], way
        assert findings[0].filename == corpus.__file__
        assert first <= findings[0].lineno < first + len(lines)


@pytest.mark.parametrize("name", corpus.SOUND)
def test_sound_programs_raise_no_alarm(name):
    for way, findings in enumerate(verdicts(name, corpus.SOUND[name])):
        assert findings == [], way


@pytest.mark.parametrize("name", [*corpus.COLLAPSED, *corpus.NOT_COLLAPSED])
def test_collapsed_is_opt_in_and_placed_at_the_outer_product(name):
    fn = (corpus.COLLAPSED | corpus.NOT_COLLAPSED)[name]
    expected = [("collapsed", fn.__code__.co_firstlineno)] * (name in corpus.COLLAPSED)
    assert bx.audit(fn, *corpus.arguments(fn)).findings == []
    values = corpus.values(fn)
    for way, form in enumerate((fn, jax.jit(fn).lower, jax.jit(with_gradient(fn)).lower)):
        with bx.watch("record", rules=["outer", "collapsed"]) as report:
            form(*values)
        assert [(finding.rule, finding.lineno) for finding in report.findings] == expected, way


def test_no_choice_of_in_axes_makes_a_sound_program_suspect():
    """The batch is as long as the programs' own axes, and goes into each argument at random."""
    generator = random.Random(0)
    for name, fn in corpus.SOUND.items():
        specs = corpus.arguments(fn)
        axes = [generator.choice([None, 0, 1][: 2 + bool(x.shape)]) for x in specs]
        batched = [
            x if i is None else x.update(shape=(*x.shape[:i], corpus.N, *x.shape[i:]))
            for x, i in zip(specs, axes, strict=True)
        ]
        assert bx.audit(jax.vmap(fn, axes, axis_size=corpus.N), *batched).findings == [], name


def test_the_stated_limits_hold():
    for programs, count in ((corpus.MISSED, 0), (corpus.FALSE_ALARMS, 1)):
        for fn in programs.values():
            assert len(bx.audit(fn, *corpus.arguments(fn)).findings) == count


def loss(prediction, target):
    return jnp.mean((prediction - target) ** 2)  # <script>


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda *args: jax.jvp(f, args, args),
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: jax.grad(lambda *args: jax.grad(f)(*args).sum()),
        jax.jacrev,
        bx.precise,
    ],
)
def test_a_finding_has_the_users_shapes_and_line(transform):
    (finding,) = outer(transform(loss), COLUMN, VECTOR)
    assert (finding.operand_shapes, finding.shape) == (((4, 1), (4,)), (4, 4))
    assert (finding.filename, finding.lineno) == (__file__, loss.__code__.co_firstlineno + 1)


def two_towers(x, head, pairs):
    prediction = x @ head  # <b>
    prediction = jax.nn.softplus(2 * prediction)
    target = pairs.sum(1)
    return (prediction - jnp.log(target)).sum()


@pytest.mark.parametrize("form", [lambda f: f, jax.jit, jax.grad, lambda f: jax.jit(jax.grad(f))])
def test_a_finding_says_where_each_operand_got_its_shape(form):
    arguments = jnp.ones((4, 3)), jnp.ones((3, 1)), jnp.ones((4, 2))
    first = two_towers.__code__.co_firstlineno
    with bx.watch("record") as watched:
        form(two_towers)(*arguments)
    for report in (watched, bx.audit(form(two_towers), *arguments)):
        (finding,) = report.findings
        assert finding.origins == ((__file__, first + 1), (__file__, first + 3))
        assert f"(4, 1) is from test_audit.py:{first + 1}: prediction = x @ head" in str(report)
        assert "head  # &lt;b&gt;" in report._repr_html_()
    with pytest.raises(bx.BroadcastError, match=r"\(4,\) is from .* pairs.sum\(1\)"):
        form(bx.strict(two_towers))(*arguments)


def test_an_argument_has_no_origin_unless_a_watch_has_seen_it_made():
    step = jax.jit(loss)
    assert outer(step, COLUMN, VECTOR)[0].origins == (None, None)
    for made in (lambda: jnp.ones((4, 1)), lambda: jnp.zeros((4, 1))):  # one reading serves both
        with bx.watch("record") as report:
            step(made(), VECTOR)
        assert report.findings[0].origins == ((__file__, made.__code__.co_firstlineno), None)
    with bx.watch("record") as report:
        step(COLUMN, VECTOR)
    assert report.findings[0].origins == (None, None)
    assert "(4, 1) is an input" in str(report)


def test_a_report_counts_the_operations_read():
    fn = jax.jit(lambda x: jnp.sin(x) * x)
    assert bx.audit(lambda x: x, VECTOR).operations == 0
    assert bx.audit(fn, VECTOR).operations == 2
    with bx.watch("record") as report:
        assert report.operations == 0
        fn(fn(VECTOR))
        jax.lax.cos(VECTOR)
    assert report.operations == 5


def test_two_accidents_are_two_findings():
    assert (
        len(
            outer(
                lambda a, b: (a - b) + jnp.where(b > 0, a, 0) * jnp.where(a > 0, b, 0),
                COLUMN,
                VECTOR,
            )
        )
        == 3
    )


def test_a_library_function_is_placed_at_the_audit():
    (finding,) = bx.audit(jnp.subtract, COLUMN, VECTOR).findings
    assert (finding.filename, finding.lineno) == (__file__, inspect.currentframe().f_lineno - 1)


def test_broadcasts_are_listed_forward_and_backward():
    def fn(bias, x):
        return (2 * x + bias + jnp.broadcast_to(bias, x.shape) + bx.broadcast_like(bias, x)).sum(1)

    report = bx.audit(with_gradient(fn), jnp.ones(3), jnp.ones((5, 3)))
    assert [(b.operation, b.operand_shapes, b.shape, b.backward) for b in report.broadcasts] == [
        ("add", ((5, 3), (3,)), (5, 3), False),
        ("broadcast", ((3,),), (5, 3), False),
        ("broadcast", ((3,),), (5, 3), False),
        ("broadcast", ((5,),), (5, 3), True),
    ]


def test_nothing_is_computed():
    def fn(a, *, b, label):
        jax.debug.callback(pytest.fail, label)
        return a - b

    huge = jax.ShapeDtypeStruct((2**30,), np.float32), jax.ShapeDtypeStruct((2**30, 1), np.float32)
    assert bx.audit(fn, huge[0], b=huge[1], label=1).findings[0].shape == (2**30, 2**30)


def test_symbolic_sizes():
    specs = jax.export.symbolic_args_specs((COLUMN, VECTOR), ("n, 1", "n"))
    assert "(n, 1), (n,) -> (n, n)" in str(bx.audit(loss, *specs))


def test_forward_sums_and_broadaxs_own_are_no_findings():
    x = jnp.ones((9, 3), BF16)
    assert bx.audit(lambda x: jax.lax.reduce_sum(x, (0,)), x).findings == []
    assert bx.audit(with_gradient(lambda b: x + bx.broadcast_like(b, x)), x[0]).findings == []


def test_a_report_prints_findings_first_and_folds_repeats():
    def fn(bias, x):
        for _ in range(3):
            x = x + bias
        return loss(x[:, :1], x[:, 0])

    report = bx.audit(jax.grad(fn), jnp.ones(2, BF16), jnp.ones((9, 2), BF16))
    text = " ".join(str(report).split())
    order = [
        "outer test_audit.py:",
        "** 2) # <script>",
        "squeeze",
        "low-precision-sum",
        "bx.precise",
        "(3 times)",
        "x = x + bias",
        "growth",
        "9x 9x 1",
        "1x 9x 3",
    ]
    places = [text.index(phrase) for phrase in order]
    assert places == sorted(places)
    html = report._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert str(bx.audit(jnp.sin, VECTOR)) == "0 findings, 0 broadcasts, 1 operation read"


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.jit, jax.grad, lambda f: lambda *args: jax.vmap(f)(*(a[None] for a in args))],
)
def test_strict(transform):
    checked = transform(bx.strict(loss))
    with pytest.raises(bx.BroadcastError) as caught:
        checked(COLUMN, VECTOR)
    line = loss.__code__.co_firstlineno + 1
    for phrase in (f"{__file__}:{line}", "prediction - target", "squeeze", "is meant", "(4, 4)"):
        assert phrase in str(caught.value)
    np.testing.assert_array_equal(checked(VECTOR, 2 * VECTOR), transform(loss)(VECTOR, 2 * VECTOR))


def test_strict_adds_nothing_to_the_program():
    programs = [str(jax.make_jaxpr(f)(VECTOR, VECTOR)) for f in (loss, bx.strict(loss))]
    assert programs[0] == programs[1]
