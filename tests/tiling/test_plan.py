"""`plan` says what happens to each large array, and XLA's figures bear it out."""

import dataclasses
import linecache
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax

import broadax as bx
from broadax._compat import LIBRARY_FUSES_WRONGLY
from broadax._drawing.words import memory
from broadax._tiling.analysis.precheck import Precheck
from tests.oracles import scratch
from tests.tiling import heads, larger, programs
from tests.tiling.cases import PROGRAMS, density, kernel, loss_of, points

ARGS = points(20_000), points(21_000)
MATRIX = 4 * 20_000**2


def test_a_tiled_array():
    plan = bx.plan(density, *ARGS)
    (array,) = plan.arrays
    assert (array.shape, array.dtype, array.nbytes) == ((20_000, 21_000, 3), np.float32, 5.04e9)
    assert (array.tiled, array.reason, array.library) == (True, None, None)
    assert np.prod(array.tile) * 4 <= 2**24
    assert array.filename == density.__code__.co_filename
    assert "x[:, None] - y" in linecache.getline(array.filename, array.lineno)
    assert (plan.scratch, plan.stock_scratch) == (
        scratch(bx.fast(density), *ARGS),
        scratch(density, *ARGS),
    )
    assert plan.device == jax.devices()[0].device_kind


@pytest.mark.parametrize("name", ["Chamfer", "softmax both ways", "attention", "median", "picked"])
@pytest.mark.parametrize("outside", [False, True])
def test_the_memory_analysis_bears_out_what_is_tiled(name, outside):
    loss = loss_of(PROGRAMS[name])
    plan = bx.plan(jax.grad(bx.fast(loss)) if outside else jax.grad(loss), *ARGS)
    assert plan.stock_scratch == scratch(jax.grad(loss), *ARGS)
    assert plan.arrays[0].tiled
    stays = sum(array.nbytes for array in plan.arrays if not array.tiled)
    assert plan.scratch <= 2**26 + 4 * stays


def at_scale(seed):
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in larger.shapes(seed)]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_a_random_program_takes_no_more_memory_than_stock_and_than_its_plan_says(seed):
    bound, loss = 2**17, programs.loss_of(programs.program(seed))
    every = range(len(programs.INPUTS))
    inside, outside = (
        bx.fast(jax.grad(loss, every), max_bytes=bound),
        jax.grad(bx.fast(loss, max_bytes=bound), every),
    )
    plan = bx.plan([inside, outside][seed // 2 % 2], *at_scale(seed))
    assert plan.scratch <= plan.stock_scratch + 8 * bound
    stays = [array.nbytes for array in plan.arrays if not array.tiled]
    assert plan.scratch <= 8 * bound + 12 * sum(stays)
    assert [x.nbytes for x in plan.arrays] == sorted((x.nbytes for x in plan.arrays), reverse=True)


def solved(x, y):
    return jnp.linalg.cholesky(kernel(x, x), symmetrize_input=False).sum()


def looped(x, y):
    return lax.while_loop(lambda k: k.sum() < 9, lambda k: k + k.T, kernel(x, x)).sum()


def stacked(x, y):
    return lax.scan(lambda v, _: (v - v.mean(), jnp.sin(v)), x[:, 0], length=len(x))[1].std()


def printed(x, y):
    jax.debug.print("{}", kernel(x, x))


def noisy(x, y):
    return jax.random.bits(jax.random.key(0, impl="rbg"), (len(x), len(x))).max(1)


STAYS = {
    solved: r"read whole by `cholesky` at test_plan.py:\d+",
    looped: r"read whole by `while` at test_plan.py:\d+",
    stacked: r"made whole by `scan` at test_plan.py:\d+",
    printed: r"read whole by `debug_\w+` at test_plan.py:\d+",
    noisy: r"drawn whole by `random_bits` at test_plan.py:\d+: only the partitionable threefry .*",
    kernel: "returned",
}


@pytest.mark.parametrize("fn", STAYS)
def test_an_array_that_stays_has_its_reason(fn, logged):
    plan = bx.plan(fn, ARGS[0], ARGS[0])
    stays = [x for x in plan.arrays if x.shape == (20_000, 20_000) and not x.tiled]
    (array,) = (x for x in stays if re.fullmatch(STAYS[fn], x.reason))
    assert array.tile is None
    assert fn in (kernel, printed) or plan.scratch >= MATRIX
    said = f"{array.filename}:{array.lineno}: {array.dtype}[20000, 20000] is {array.reason}"
    assert f"not tiled: {said}" in logged("not tiled")


def test_what_a_backward_pass_keeps_is_not_called_returned():
    """So deep a matmul is not computed again unless its result is too large to keep."""
    shapes = (2048, 1024), (50_000, 1024)
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    plan = bx.plan(jax.grad(bx.fast(lambda h, w: jax.nn.logsumexp(h @ w.T, 1).sum())), *args)
    assert plan.arrays[0].reason == "kept for the backward pass"
    assert "returned" not in [x.reason for x in plan.arrays]
    partial_sums = 1 / 16 if LIBRARY_FUSES_WRONGLY else 0  # of the loop that guards the sum
    assert plan.scratch <= (1 + partial_sums) * plan.stock_scratch


def test_the_bound_of_a_call_inside_counts_and_the_rest_is_outside():
    def fn(x, y):
        return bx.fast(density, max_bytes=2**16)(x, y) + jnp.sort(x[:, :1] * y[:, 0]).sum()

    plan = bx.plan(jax.jit(fn), *ARGS)
    assert np.prod(plan.arrays[0].tile) * 4 <= 2**16
    assert plan.arrays[1].reason == "computed outside `fast`"
    assert bx.plan(jax.jit(fn), *ARGS) == plan


@pytest.mark.slow
def test_planning_leaves_fast_switched_on():
    fn = jax.jit(bx.fast(jax.grad(PROGRAMS["Chamfer"])))
    plan = bx.plan(fn, *ARGS)
    assert scratch(fn, *ARGS) == plan.scratch < plan.stock_scratch / 100


def test_it_takes_arguments_as_audit_does_and_runs_nothing():
    def loss(model, params, x, *, fn, labels):
        jax.debug.callback(pytest.fail, "it ran")
        return fn(model.apply(params, x), labels).mean()

    model = linen.Dense(20_000)
    params = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros(8))
    x, labels = np.zeros((9000, 8), np.float32), np.zeros(9000, np.int32)
    fn = optax.softmax_cross_entropy_with_integer_labels
    (array,) = bx.plan(loss, model, params, x, fn=fn, labels=labels).arrays
    assert (array.tiled, array.filename) == (True, __file__)
    assert array.library.startswith("flax.linen")


def test_a_plan_is_immutable_and_only_of_a_function():
    plan = bx.plan(jnp.sin, ARGS[0])
    assert plan.arrays == ()
    assert str(plan).startswith("`fast` finds no large array")
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.scratch = 0
    with pytest.raises(TypeError, match="plan"):
        bx.plan(ARGS[0])


def test_the_text_and_the_html():
    plan = bx.plan(solved, *ARGS)
    verdict, _, header, *rows = str(plan).splitlines()
    assert re.fullmatch(
        r"`fast` tiles \d of \d large arrays: [\d.]+ GiB of scratch on .*JAX\.", verdict
    )
    assert header.split() == ["size", "array", "line", "outcome"]
    assert re.match(r" +4\.5 GiB  float32\[20000, 20000, 3\] +cases.py:\d+ +tiled as \[", rows[0])
    named = dataclasses.replace(plan.arrays[0], filename="<b>.py", library="<i>")
    html = dataclasses.replace(plan, arrays=(named,), scratch=1, stock_scratch=4)._repr_html_()
    assert "<b>" not in html
    assert "<i>" not in html
    assert "&lt;b&gt;.py" in html
    stock, ours = map(int, re.findall(r"height:12px;width:(\d+)px", html))
    assert stock == 4 * ours


def momentum_step(w, m, h):
    m = 0.9 * m + jax.grad(lambda w: heads.plain(h, w.T, jnp.arange(len(h))))(w)
    return w - m, m


STEP = [jax.ShapeDtypeStruct(x, jnp.float32) for x in [(256, 64_000)] * 2 + [(4096, 256)]]


@pytest.mark.parametrize(
    "options",
    [{"donate_argnums": (0, 1)}, {"compiler_options": {"xla_backend_optimization_level": 0}}],
)
def test_a_jitted_function_is_planned_with_its_options(options):
    ours, stock = (jax.jit(fn, **options) for fn in (bx.fast(momentum_step), momentum_step))
    figures = [
        fn.lower(*STEP).compile().memory_analysis().temp_size_in_bytes for fn in (ours, stock)
    ]
    for plan in (
        bx.plan(ours, *STEP),
        bx.plan(stock, *STEP),
        bx.plan(partial(ours, STEP[0]), *STEP[1:]),
    ):
        assert [plan.scratch, plan.stock_scratch] == figures
        assert plan.arrays[0].tiled


def test_the_donation_of_a_jit_inside_a_wrapper_counts():
    step = jax.jit(bx.fast(momentum_step), donate_argnums=(0, 1))
    assert bx.plan(lambda *args: step(*args), *STEP).scratch == bx.plan(step, *STEP).scratch


def test_stock_jaxs_program_need_not_compile(monkeypatch):
    compile_ = jax.stages.Lowered.compile

    def for_a_small_chip(lowered):
        if "20000x21000x3" in lowered.as_text():
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of <memory>.\nMore")
        return compile_(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", for_a_small_chip)
    plan = bx.plan(density, *ARGS)
    assert (plan.stock_scratch, plan.arrays[0].tiled) == (None, True)
    assert 0 < plan.scratch < 2**26
    assert "program does not compile (RESOURCE_EXHAUSTED: Ran out of <memory>)." in str(plan)
    assert "&lt;memory&gt;" in plan._repr_html_()


def test_a_compiler_need_not_give_figures(monkeypatch):
    monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", lambda _: None)
    plan = bx.plan(density, *ARGS)
    assert (plan.scratch, plan.stock_scratch, plan.arrays[0].tiled) == (None, None, True)
    assert "no memory analysis" in str(plan)
    assert "no memory analysis" in plan._repr_html_()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU has a kernel library")
def test_what_the_kernel_library_hides_is_counted():
    def fn(x, first, second):
        conv = partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))
        hidden = jax.nn.relu(conv(x, first, (1, 1), "SAME"))
        return conv(hidden, second, (1, 1), "SAME").mean((1, 2))

    shapes = (128, 128, 128, 3), (3, 3, 3, 128), (3, 3, 128, 128)
    plan = bx.plan(fn, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    assert min(plan.scratch, plan.stock_scratch) >= 2**30
    assert not plan.arrays[0].tiled
    assert "kernel library" in str(plan)


@pytest.mark.parametrize("passes_the_precheck", [True, False])
def test_a_tile_that_is_reported_is_emitted(passes_the_precheck, monkeypatch):
    """The array of this program grows by a pad, and then by its windows."""
    if not passes_the_precheck:
        monkeypatch.setattr(Precheck, "may_tile", lambda *_: False)
    fn, args = bx.fast(programs.program(97), max_bytes=3000), programs.arguments(97, "float32")
    is_reported = any(array.tiled for array in bx.plan(fn, *args).arrays)
    assert (
        is_reported
        == ("7x3x16x3xf32" not in jax.jit(fn).lower(*args).as_text())
        == passes_the_precheck
    )


HEAD = [jax.ShapeDtypeStruct(x, jnp.float32) for x in ((4096, 256), (80_000, 256))]
LABELS, MATMUL = jax.ShapeDtypeStruct((4096,), jnp.int32), 2 * 4096 * 256 * 80_000
both = partial(jax.value_and_grad, argnums=(0, 1))


def test_the_matmul_work_counts_each_step_of_a_loop():
    inside, outside = (
        bx.plan(fn, *HEAD, LABELS) for fn in (both(heads.plain), both(bx.fast(heads.plain)))
    )
    assert (inside.flops, inside.stock_flops, outside.flops) == (3 * MATMUL, 3 * MATMUL, 4 * MATMUL)
    assert "in stock JAX, for the same matmul work (503 GFLOP)." in str(inside)
    assert "for 1.33 times the matmul work (671 GFLOP)." in str(outside)
    assert re.search("503 GFLOP.*671 GFLOP", outside._repr_html_().split("<table")[1], re.S)


def test_the_rounds_of_a_loop_count_with_their_own_work():
    a = jax.ShapeDtypeStruct((32_768, 256), jnp.float32)
    assert bx.plan(both(heads.two_sided), a, a).flops == 4 * 2 * 32_768**2 * 256


def test_the_work_of_convolutions_branches_and_loops():
    def convolved(x, kernel):
        return lax.conv_general_dilated(x, kernel, (2,), [(0, 0)], feature_group_count=2)

    def branched(x):
        return lax.cond(x[0, 0] > 0, lambda: x @ x @ x, lambda: x @ x)

    x, product = jax.ShapeDtypeStruct((64, 64), jnp.float32), 2 * 64**3
    shapes = (jax.ShapeDtypeStruct(x, jnp.float32) for x in ((5, 8, 21), (6, 4, 3)))
    assert bx.plan(convolved, *shapes).flops == 2 * (5 * 6 * 10) * (4 * 3)
    assert (
        bx.plan(lambda x: lax.fori_loop(0, 7, lambda _, x: branched(x), x), x).flops == 14 * product
    )
    plan = bx.plan(lambda x: lax.while_loop(lambda x: x.sum() < 9, branched, x), x)
    assert (plan.flops, plan.stock_flops) == (None, None)
    assert "depends on the length of a loop" in str(plan)


def test_the_peak_has_arguments_and_results_but_not_what_is_donated():
    weights, batch = 2 * 4 * 256 * 64_000, 4 * 4096 * 256
    kept, donated = (bx.plan(jax.jit(momentum_step, donate_argnums=x), *STEP) for x in ((), (0, 1)))
    assert kept.peak - kept.scratch == pytest.approx(2 * weights + batch, abs=64)
    assert donated.stock_peak - donated.stock_scratch == pytest.approx(weights + batch, abs=64)
    assert f"The peak is {memory(kept.peak)}, against {memory(kept.stock_peak)} in" in str(kept)
    assert memory(kept.peak) in kept._repr_html_().split("<table")[1]


def test_a_loop_of_one_step_counts_once():
    q, keys = (jax.ShapeDtypeStruct((n, 64), jnp.float32) for n in (100, 400_000))
    fn = bx.fast(lambda q, keys: jnp.sort(q @ keys.T, 1)[:, 200_000], max_bytes=2**27)
    assert "broadax_steps_1" in jax.jit(fn).lower(q, keys).as_text(debug_info=True)
    assert bx.plan(fn, q, keys).flops == 2 * 100 * 64 * 400_000
