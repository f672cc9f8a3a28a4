"""Schedules as data. Nothing here is compiled."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import broadax as bx
from broadax._compat import LIBRARY_FUSES_WRONGLY, open_jaxpr
from broadax._tiling.analysis.precheck import precheck
from broadax._tiling.frontend import runs
from broadax._tiling.ir.loops import Loop, Nest, placed
from broadax._tiling.options import Options, Setting
from broadax._tiling.pipeline import scheduled
from broadax._tiling.rewrites.driver import rewritten
from broadax._tiling.rewrites.tidying import calls, dead_code, duplicates
from broadax._tiling.schedule import search
from broadax._tiling.schedule.candidates import Tiler
from broadax._tiling.schedule.ordering import Ordering
from broadax._tiling.schedule.sizing import even_block
from broadax._tiling.targets import target_for
from tests.tiling import programs
from tests.tiling.cases import distances, kernel
from tests.tiling.heads import plain


def traced(fn, *shapes):
    types = (x if hasattr(x, "dtype") else jax.ShapeDtypeStruct(x, jnp.float32) for x in shapes)
    return jax.make_jaxpr(fn)(*types)


def schedule_of(fn, *shapes, max_bytes=None, platform="cpu"):
    setting = Setting(Options(max_bytes), target_for(platform, max_bytes))
    flat = rewritten(open_jaxpr(traced(fn, *shapes)), [calls, dead_code, duplicates], setting)
    return scheduled(flat, setting)


def loops_in(steps):
    """Each loop as its dim's size, its block, and the loops inside it."""
    steps = (x for step in steps for x in (step.steps if type(step) is Nest else [step]))
    return [(x.dim.size, x.block, *loops_in(x.body)) for x in steps if type(x) is Loop]


def jobs_in(schedule):
    nests = (step for step in schedule.steps if type(step) is Nest)
    return [job for nest in nests for job, _ in placed(nest.steps)]


def test_reductions_along_both_axes_share_a_loop():
    schedule = schedule_of(
        lambda x, y: ((k := kernel(x, y)).sum(0), k.max(1)), (9000, 3), (7000, 3)
    )
    assert len(loops_in(schedule.steps)) == 1


def test_sorts_along_both_axes_get_a_loop_each():
    def fn(x, y):
        return [jnp.sort(distances(x, y), axis).take(3, axis) for axis in (0, 1)]

    sizes = [size for size, _ in loops_in(schedule_of(fn, (9000, 3), (7000, 3)).steps)]
    assert sorted(sizes) == [7000, 9000]


def test_returned_distances_are_not_cut_along_their_features():
    schedule = schedule_of(distances, (3000, 768), (3000, 768), max_bytes=2**30, platform="cuda")
    (decision,) = (x for x in schedule.decisions if x.tile)
    assert decision.tile[2] == 768


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("tokens", [(100,), (130,), (8192,), (8, 1024), (1024, 8), (3, 5, 701)])
def test_the_tile_of_a_matmul_has_128_rows_if_there_are_so_many(tokens, platform):
    labels = jax.ShapeDtypeStruct(tokens, jnp.int32)
    shapes = (*tokens, 512), (3_000_000 if platform == "cpu" else 12_000_000, 512), labels
    schedule = schedule_of(jax.grad(plain, (0, 1)), *shapes, platform=platform)
    (decision,) = (x for x in schedule.decisions if x.tile)
    assert jnp.prod(jnp.array(decision.tile[:-1])) >= min(128, labels.size)


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, keys: jax.nn.logsumexp(q @ keys.T, 1),
        lambda q, keys: jax.nn.softmax(q @ keys.T / 8) @ keys,
        lambda q, keys: lax.top_k(q @ keys.T, 5),
        lambda q, keys: (q @ keys.T).argmin(1),
    ],
)
def test_a_running_reducer_computes_the_scores_once(fn):
    jobs = jobs_in(schedule_of(fn, (4096, 64), (10**7, 64)))
    assert sum(job.op.results[0].shape == (4096, 10**7) and len(job.reduced) for job in jobs) == 1


def test_leaving_it_alone_is_a_candidate():
    """A second pass costs a second matmul, which a deep one does not repay."""

    def fn(a, b):
        return (scores := a @ b.T).max(0), jnp.tanh(scores - scores.mean()).max(1)

    assert loops_in(schedule_of(fn, (8000, 16), (8000, 16)).steps)
    assert not loops_in(schedule_of(fn, (8000, 2048), (8000, 2048)).steps)
    assert loops_in(schedule_of(fn, (80_000, 2048), (80_000, 2048)).steps)


def test_the_work_of_planning_grows_linearly(monkeypatch):
    calls, ready = [], Ordering._ready
    monkeypatch.setattr(Ordering, "_ready", lambda *args: calls.append(0) or ready(*args))

    def work(count):
        def fn(x, y):
            d = distances(x, y)
            return [jnp.exp(-d * (i + 1)).sum(i % 2) for i in range(count)]

        calls.clear()
        assert len(loops_in(schedule_of(fn, (15_000, 3), (16_000, 3)).steps)) == 1
        return len(calls)

    assert work(200) <= 11 * work(20)


def test_a_program_with_nothing_to_tile_is_never_analysed(monkeypatch, caplog):
    def fn(w, x):
        return jax.nn.gelu(x @ w + w.mean(0)).mean()

    caplog.set_level("WARNING", "broadax.fast")  # the manual's code leaves the log on
    monkeypatch.setattr(runs, "top_of", None)
    monkeypatch.setattr(search, "Growth", None)
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((512, 2048), (16_384, 512))]
    for each in bx.fast(jax.grad(fn)), jax.grad(bx.fast(fn)):
        assert "while" not in jax.jit(each).lower(*args).as_text()


@pytest.mark.parametrize("seed", [97, *range(20)])
def test_the_precheck_misses_nothing_that_would_be_tiled(seed):
    fn, args = programs.program(seed), programs.arguments(seed, "float32")
    for max_bytes in 300, 3000, 10_000:
        tiles = loops_in(schedule_of(fn, *args, max_bytes=max_bytes).steps)
        assert not tiles or precheck(traced(fn, *args)).may_tile(
            target_for("cpu", max_bytes).bounds
        )


@given(*[st.integers(1, 5000)] * 3)
def test_a_block_keeps_its_limits_and_wastes_little(size, most, least):
    least = min(least, most, size)
    block = even_block(size, most, least)
    assert least <= block <= min(size, max(most, 2 * least))
    assert -(-size // block) * block <= size + max(size // 2, -(-size // block))


def test_an_unrolled_solver_is_priced_in_linear_time(monkeypatch):
    jobs, best = [], Tiler.best

    def counted(tiler, choice, passes, blockers):
        jobs.extend(job for each in passes for job in each.jobs)
        return best(tiler, choice, passes, blockers)

    def work(steps):
        def fn(x, y):
            d, u = distances(x, y), x[:, 0]
            for _ in range(steps):
                u = -jax.nn.logsumexp(-jax.nn.logsumexp(u[:, None] - d, 0) - d, 1)
            return u.sum()

        jobs.clear()
        schedule_of(jax.grad(fn), (20_000, 3), (21_000, 3))
        return len(jobs)

    monkeypatch.setattr(Tiler, "best", counted)
    assert work(18) <= 2.1 * work(9)


@pytest.mark.skipif(LIBRARY_FUSES_WRONGLY, reason="all such sums are guarded")
@pytest.mark.parametrize(("columns", "is_planned"), [(500, True), (700, False)])
def test_a_sum_that_feeds_a_far_larger_array_is_left_to_the_library(columns, is_planned):
    """Which would not otherwise fuse the matmul with what follows."""

    def fn(x, y):
        return jnp.cos((x**2).sum(1)[:, None] - x @ y.T)

    args = [jax.ShapeDtypeStruct((n, 6), "f") for n in (2000, columns)]
    assert ("optimization_barrier" in jax.jit(bx.fast(fn)).lower(*args).as_text()) == is_planned
