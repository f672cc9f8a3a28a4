"""What `watch` reports, and when. `test_audit.py` runs the corpus through it."""

import asyncio
import gc
import inspect
import threading
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.linen import fp8_ops
from jax import lax

import broadax as bx
from broadax._audit import live, memory
from tests.oracles import BF16

pytestmark = pytest.mark.usefixtures("default_promotion")

COLUMN, VECTOR, SQUARE = jnp.ones((4, 1)), jnp.ones(4), jnp.ones((4, 4))


def here(offset=0):
    return __file__, inspect.currentframe().f_back.f_lineno + offset


def places(report):
    return [(finding.filename, finding.lineno) for finding in report.findings]


def found(fn, *args, rules=None):
    with bx.watch("record", rules=rules) as report:
        fn(*args)
    return [finding.rule for finding in report.findings]


def test_a_warning_is_placed_at_the_users_line_and_given_once():
    with pytest.warns(bx.BroadcastWarning, match="outer.*squeeze") as caught, bx.watch() as report:  # noqa: PT031
        for size in (3, 4, 4):
            jnp.ones((size, 1)) - jnp.ones(size)
            assert places(report) == [here(-1)]
    assert [(w.filename, w.lineno) for w in caught] == places(report)
    assert issubclass(bx.BroadcastWarning, UserWarning)
    assert isinstance(report, bx.Report)
    assert isinstance(report.findings[0], bx.Finding)
    assert [(b.operation, b.shape) for b in report.broadcasts] == [("sub", (3, 3))]


def test_raise_stops_the_operation_each_time():
    ran = []

    @jax.jit
    def step(a, b):
        jax.debug.callback(ran.append, a)
        return a - b

    with bx.watch("raise"):
        for _ in range(2):
            with pytest.raises(bx.BroadcastError, match=r"return a - b"):
                step(COLUMN, VECTOR)
    jax.effects_barrier()
    assert ran == []
    assert step(COLUMN, VECTOR).shape == (4, 4)


def test_watching_ends_with_the_block_even_after_an_error():
    with pytest.raises(ZeroDivisionError), bx.watch("raise") as report:
        raise ZeroDivisionError
    assert (COLUMN - VECTOR).shape == (4, 4)
    assert report.findings == []


def test_jaxs_own_errors_are_left_as_they_are():
    with bx.watch("raise"), pytest.raises(TypeError, match="incompatible shapes"):
        lax.add(jnp.ones(3), jnp.ones(4))


@pytest.mark.parametrize(
    ("call", "error", "phrase"),
    [
        (lambda: bx.watch("fail"), ValueError, "'record', 'warn', 'raise'"),
        (lambda: bx.watch(rules=["inner"]), ValueError, "'outer', 'misaligned', 'ambiguous'"),
        (lambda: bx.strict(jnp.sin, rules=["inner"]), ValueError, "inner"),
        (lambda: bx.strict(3), TypeError, "strict"),
        (lambda: bx.watch(rules=3), TypeError, "rules must be"),
        (lambda: bx.strict(jnp.sin, rules=3), TypeError, "rules must be"),
    ],
)
def test_bad_arguments(call, error, phrase):
    with pytest.raises(error, match=phrase):
        call()


def test_a_function_compiled_earlier_is_read_once_for_all_watches(monkeypatch):
    step = jax.jit(lambda a, b: (a - b).sum())
    line = here(-1)
    step(COLUMN, VECTOR)
    readings, read = [], live._read
    monkeypatch.setattr(live, "_read", lambda *a, **k: readings.append(1) or read(*a, **k))
    for _ in range(2):
        with bx.watch("record") as report:
            for _ in range(5):
                step(COLUMN, VECTOR)
        assert places(report) == [line]
    assert len(readings) == 1


AHEAD_OF_TIME = {
    "lower": lambda step, *args: step.lower(*args).compile()(*args),
    "trace": lambda step, *args: step.trace(*args).lower(),
    "export": lambda step, *args: jax.export.export(step)(*args),
    "shapes": lambda step, *args: step.lower(*jax.eval_shape(lambda: args)),
}


@pytest.mark.parametrize("way", AHEAD_OF_TIME)
def test_a_function_compiled_ahead_of_time_is_read_by_each_watch(way):
    step = jax.jit(lambda state, b: (state["a"] - b).sum())
    line = here(-1)
    with bx.watch("record") as outer, bx.watch("record") as inner:
        AHEAD_OF_TIME[way](step, {"a": VECTOR}, VECTOR)
        assert outer.findings == []
        AHEAD_OF_TIME[way](step, {"a": COLUMN}, VECTOR)
    assert places(outer) == places(inner) == [line]
    with bx.watch("raise"), pytest.raises(bx.BroadcastError, match="outer"):
        AHEAD_OF_TIME[way](step, {"a": COLUMN}, VECTOR)
    AHEAD_OF_TIME[way](step, {"a": COLUMN}, VECTOR)


def test_lowering_is_read_with_refs_keys_static_and_symbolic_sizes():
    def step(total, key, a, power):
        total[...] += (a - jax.random.normal(key, a.shape[:1])).sum() ** power

    lower = jax.jit(step, static_argnums=3).lower
    assert found(lower, jax.new_ref(jnp.zeros(())), jax.random.key(0), COLUMN, 2) == ["outer"]
    column = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 1"), "float32")
    assert found(jax.export.export(jax.jit(lambda a: a - a[:, 0])), column) == ["outer"]


def test_a_jitted_function_is_judged_by_what_each_call_passes():
    difference = jax.jit(lambda a, b: a - b)
    assert found(lambda: difference(VECTOR[:, None], VECTOR)) == []
    assert found(lambda: difference(COLUMN, VECTOR)) == ["outer"]
    assert found(lambda: difference(SQUARE, SQUARE.sum(0))) == []
    assert found(lambda: difference(SQUARE, SQUARE.sum(1))) == ["misaligned"]
    assert found(lambda: difference(SQUARE, jnp.eye(4).sum(1))) == []


def test_a_number_is_a_weight_if_it_is_an_argument_of_the_users_jit():
    def residual(slope):
        return VECTOR.reshape(-1, 1) * slope - SQUARE[0]

    assert found(residual, 2.0) == []
    assert found(jax.jit(residual), 2.0) == found(residual, jnp.float32(2) * VECTOR[0]) == ["outer"]


def test_a_mark_follows_an_eager_value_into_a_closure_and_the_next_watch():
    with bx.watch("raise"):
        marked = jnp.exp(VECTOR[:, None])
    for form in (lambda: marked - VECTOR, jax.jit(lambda: marked - VECTOR)):
        assert found(form) == []
    assert found(lambda: jnp.exp(COLUMN) - VECTOR) == ["outer"]


def test_nothing_is_kept_alive_and_nothing_piles_up():
    step = jax.jit(lambda a: a / a.sum(1, keepdims=True))
    with bx.watch("raise") as report:
        marked, state = VECTOR[:, None], jnp.ones((4, 4))
        references = list(map(weakref.ref, (marked, state)))
        assert memory.recall(marked)
        del marked
        sizes = []
        for _ in range(2):
            for _ in range(50):
                state = step(state) - state.mean(0) * VECTOR[:, None]
                (state[0] * VECTOR[:, None]).sum()
            gc.collect()
            readings = sum(map(len, live._SUMMARIES.values()))
            sizes.append((len(memory._ORIGINS), readings, len(report.broadcasts)))
        assert [reference() for reference in references] == [None, None]
    assert sizes[0] == sizes[1]


def test_a_function_that_is_dropped_takes_its_constants_along():
    constant = jnp.arange(4.0)
    reference = weakref.ref(constant)
    with bx.watch("raise"):
        jax.jit(lambda a, c=constant: a[:, None] - c)(VECTOR)
        del constant
        gc.collect()
        assert reference() is None


def test_an_array_that_takes_no_weak_reference_is_watched():
    assert found(lax.convert_element_type, VECTOR, fp8_ops.fp32_max_grad) == []


def test_each_thread_has_its_own_watch():
    inner = []

    @jax.numpy_rank_promotion("allow")
    def work():
        COLUMN - VECTOR
        inner.extend(found(lambda: SQUARE / SQUARE.sum(1)))

    with bx.watch("record") as report:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert (report.findings, inner) == ([], ["misaligned"])


def test_watches_nest():
    with bx.watch("record", rules=["misaligned"]) as outer:
        assert found(lambda: (COLUMN - VECTOR) / SQUARE, rules=["outer"]) == ["outer"]
        assert found(lambda: VECTOR[:, None] - VECTOR + SQUARE / SQUARE.sum(1)) == ["misaligned"]
    assert [finding.rule for finding in outer.findings] == ["misaligned"]


def commented(column, square):
    column - VECTOR  # broadax: ignore
    column - VECTOR  # broadax: ignore[outer]
    column - VECTOR  # noqa: B018, RUF100  # broadax: ignore[misaligned, outer] since it is meant
    optax.huber_loss(column, VECTOR)  # broadax: ignore
    square / square.sum(1)  # broadax: ignore[misaligned]
    jnp.sum(
        column - VECTOR,
    )  # broadax: ignore
    jnp.sum(  # broadax: ignore[outer]
        column - VECTOR,
    )
    if square.size:  # broadax: ignore
        # broadax: ignore
        column - VECTOR, "# broadax: ignore"
    first = column - VECTOR  # broadax: ignore[misaligned]
    return first + (column - VECTOR)  # broadax: ignored


def test_a_comment_silences_its_statement_everywhere():
    lines, first = inspect.getsourcelines(commented)
    loud = [(__file__, first + len(lines) - back) for back in (3, 2, 1)]
    assert places(bx.audit(commented, COLUMN, SQUARE)) == loud
    for form in (commented, jax.jit(commented)):
        with bx.watch("record") as report:
            form(COLUMN, SQUARE)
        assert places(report) == loud
    quiet = bx.strict(lambda a, b: a - b)  # broadax: ignore
    assert quiet(COLUMN, VECTOR).shape == (4, 4)


def test_a_finding_in_a_library_names_its_function_and_advises_the_caller():
    loss = lambda a, b: optax.huber_loss(a, b)  # noqa: E731
    line = here(-1)
    with bx.watch("record") as report:
        loss(COLUMN, VECTOR)
    for (finding,) in (report.findings, bx.audit(loss, COLUMN, VECTOR).findings):
        assert (finding.filename, finding.lineno) == line
        assert finding.library == "optax.losses.huber_loss"
        for phrase in ("`optax.losses.huber_loss`", "pass it", "# broadax: ignore[outer]"):
            assert phrase in finding.message
    assert bx.audit(lambda a, b: a - b, COLUMN, VECTOR).findings[0].library is None


def test_lengths_must_be_equal_and_in_a_library_not_by_chance():
    for fn in (optax.huber_loss, jnp.subtract):
        assert found(fn, jnp.ones((4, 1, 2)), jnp.ones((3, 2))) == []
        assert found(fn, jnp.ones((3, 1, 2)), jnp.ones((3, 2))) == ["outer"]
    for length, rules in ((3, []), (4, ["outer"])):
        assert found(optax.huber_loss, jnp.ones((2, length, 1)), jnp.ones(length)) == rules
        assert found(jnp.add, jnp.ones((2, length, 1)), jnp.ones(length)) == ["outer"]
    dot = optax.losses.cosine_similarity
    assert found(dot, jnp.ones((4, 1, 2)), jnp.ones((3, 2))) == []
    assert found(dot, jnp.ones((3, 1, 2)), jnp.ones((3, 2))) == ["outer"]


@pytest.mark.parametrize("form", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("fn", "rules"),
    [
        (lambda: SQUARE * VECTOR, ["ambiguous"]),
        (lambda: jnp.where(VECTOR > 0, SQUARE, 0), ["ambiguous"]),
        (lambda: jnp.ones((4, 3, 4)) + VECTOR, ["ambiguous"]),
        (lambda: jnp.ones((4, 4, 4)) + SQUARE, ["ambiguous"]),
        (lambda: jnp.ones((3, 4)) + VECTOR, []),
        (lambda: SQUARE * VECTOR[None] * VECTOR[:, None] * 2, []),
        (lambda: SQUARE - SQUARE.mean(0), []),
        (lambda: jax.vmap(lambda row: row * VECTOR)(SQUARE), []),
        (lambda: jnp.tril(SQUARE) @ jax.nn.softmax(SQUARE), []),
    ],
)
def test_ambiguous_is_opt_in(fn, rules, form):
    assert found(form(fn), rules=["ambiguous"]) == rules
    assert found(form(fn)) == bx.audit(fn).findings == []


def test_strict_takes_rules():
    normalized = lambda a: a / a.sum(1)  # noqa: E731
    np.testing.assert_array_equal(bx.strict(normalized)(SQUARE), 0.25)
    with pytest.raises(bx.BroadcastError, match=r"misaligned(.|\n)*keepdims"):
        bx.strict(normalized, rules=["misaligned"])(SQUARE)


@pytest.mark.parametrize("form", [lambda f: f, jax.jit])
def test_an_outer_product_is_not_reported_again_when_it_collapses(form):
    fn = form(lambda a, b: (a - b).mean())
    assert found(fn, COLUMN, VECTOR, rules=["outer", "collapsed"]) == ["outer"]
    assert found(fn, COLUMN, VECTOR, rules=["collapsed"]) == ["collapsed"]


@pytest.mark.parametrize("form", [lambda f: f, jax.jit])
def test_narrow_sums_are_opt_in_and_precise_clears_them(form):
    def loss(bias, x):
        return (x + bias).astype(jnp.float32).sum()

    arguments, rules = (jnp.ones(3, BF16), jnp.ones((9, 3), BF16)), ["low-precision-sum"]
    assert found(form(jax.grad(loss)), *arguments) == []
    assert found(form(jax.grad(loss)), *arguments, rules=rules) == rules
    assert found(form(bx.precise(jax.grad(loss))), *arguments, rules=rules) == []


def test_the_longest_sums_come_first():
    def loss(bias):
        short = jnp.ones((9, 3), BF16) + bias
        long = jnp.ones((900, 3), BF16) + bias
        middle = jnp.ones((90, 3), BF16) + bias
        return short.sum() + long.sum() + middle.sum()

    bias = jnp.ones(3, BF16)
    with bx.watch("record", rules=["low-precision-sum"]) as report:
        jax.jit(jax.grad(loss))(bias)
    for findings in (report.findings, bx.audit(jax.grad(loss), bias).findings):
        assert [finding.operand_shapes[0][0] for finding in findings] == [900, 90, 9]


def test_warnings_as_errors_and_filters_apply():
    with (
        warnings.catch_warnings(action="ignore", category=bx.BroadcastWarning),
        bx.watch() as report,
    ):
        COLUMN - VECTOR
    assert len(report.findings) == 1
    with pytest.raises(bx.BroadcastWarning), bx.watch():
        COLUMN - VECTOR


def test_double_centring_is_known_once_both_halves_are_seen():
    def centred(a):
        means = a.mean(1)
        return a - means - means[:, None]

    assert bx.audit(centred, SQUARE).findings == found(jax.jit(centred), SQUARE) == []
    assert found(centred, SQUARE) == ["misaligned"]


def is_watched():
    """Whether a watch that warns is running. The tests turn its warning into an error."""
    try:
        exec("COLUMN - VECTOR")  # on a line that no watch has reported
    except bx.BroadcastWarning:
        return True
    return False


def test_overlapping_tasks_keep_their_own_findings_and_leave_no_watch_behind():
    async def task(fn, before, inside):
        await asyncio.sleep(before)
        with bx.watch("record") as report:
            await asyncio.sleep(inside)
            fn()
        return [finding.rule for finding in report.findings]

    async def both():
        first = task(lambda: COLUMN - VECTOR, 0, 0.02)
        return await asyncio.gather(first, task(lambda: SQUARE / SQUARE.sum(1), 0.01, 0.03))

    assert asyncio.run(both()) == [["outer"], ["misaligned"]]
    COLUMN - VECTOR  # so that it has been traced, whichever tests ran before
    with jax.no_tracing():  # which refuses any jitted call under a watch
        COLUMN - VECTOR


def test_a_generator_can_end_its_watch_inside_another():
    def watching():
        with bx.watch("raise"):
            yield

    generator = watching()
    next(generator)
    with bx.watch():
        generator.close()
        assert is_watched()
    assert not is_watched()


def test_a_watch_can_be_entered_again_once_it_has_ended():
    watch = bx.watch("record")
    with watch as first:
        COLUMN - VECTOR
        with pytest.raises(RuntimeError, match="running already"), watch:
            pass
    with watch as second:
        SQUARE / SQUARE.sum(1)
    assert [[f.rule for f in r.findings] for r in (first, second)] == [["outer"], ["misaligned"]]


@pytest.mark.parametrize(
    ("module", "name"), [(live, "read"), (memory, "remember"), (memory, "follow")]
)
def test_a_fault_in_the_audit_gives_one_warning_and_the_program_goes_on(module, name, monkeypatch):
    def program():
        return jax.grad(lambda v: jax.nn.relu(v[:, None] - 2 * v[0] * SQUARE).sum())(-VECTOR)

    expected = program()
    monkeypatch.setattr(module, name, lambda *_: [][0])
    with pytest.warns(RuntimeWarning, match="could not audit.*IndexError") as caught:
        results = list(map(bx.strict(lambda _: program()), range(2)))
    assert len(caught) == 1
    np.testing.assert_array_equal(results, [expected] * 2)


def test_in_these_tests_such_a_fault_is_an_error(monkeypatch):
    monkeypatch.setattr(live, "read", lambda *_: [][0])
    with pytest.raises(RuntimeWarning, match="could not audit"), bx.watch():
        VECTOR + 1
