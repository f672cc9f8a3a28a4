"""The printer, the log at level `DEBUG`, and the verifier. Nothing here is compiled."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import broadax as bx
from broadax._compat import open_jaxpr
from broadax._jaxpr.equations import with_equations
from broadax._tiling.ir import verifier
from broadax._tiling.ir.loops import Nest, jobs_in
from tests.tiling.cases import distances, forces
from tests.tiling.test_planner import schedule_of, traced

GUIDE = (Path(__file__).parents[2] / "docs" / "contributing.md").read_text()


def scores(q, keys):
    return jax.nn.logsumexp(q @ keys.T, axis=1)


def matches(x, y):
    return ((d := x @ y.T) == d.max()).sum(1)


def online():
    return schedule_of(scores, (4096, 64), (1_000_000, 64), max_bytes=2**20)


EXAMPLES = {
    "tiles": online,
    "rounds": lambda: schedule_of(matches, (60_000, 64), (8000, 64)),
    "a sweep": lambda: schedule_of(lambda x, y: distances(x, y).min(1), (6000, 3), (6000, 3)),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_guide_shows_what_the_printer_prints(name):
    """Which plain operations there are depends on the version of JAX."""
    nests = re.findall(r"^nest.*\n(?: .*\n)+", f"{EXAMPLES[name]()!r}\n", re.M)
    assert nests
    assert [nest for nest in nests if nest not in GUIDE] == []


def test_a_plan_prints_in_a_few_lines():
    gradient = jax.grad(lambda x, y: forces(x, y).sum(), (0, 1))
    assert 10 < len(repr(schedule_of(gradient, (6000, 3), (6000, 3))).splitlines()) < 60


def debugged(caplog, fn, *shapes):
    caplog.set_level(logging.DEBUG, "broadax.fast")
    jax.jit(bx.fast(fn)).lower(*(jax.ShapeDtypeStruct(x, jnp.float32) for x in shapes))
    return [x.getMessage() for x in caplog.records if x.levelno == logging.DEBUG]


def test_the_log_shows_each_change_each_candidate_and_the_schedule(caplog):
    told = debugged(caplog, lambda x, y: jnp.sort(distances(x, y))[:, :5], (9000, 3), (7000, 3))
    changes = dict(x.split(":", 1) for x in told if x.startswith("after "))
    assert "top_k" in changes["after rankings_as_top_k"]
    assert "after slices_before_matmuls" not in changes
    candidates = [x for x in told if x.startswith("candidate for float32[9000, 7000, 3]: ")]
    assert any(re.search(r"9000 by \d+: [\d.e-]+ s", x) for x in candidates)
    assert re.search(r"as stock JAX: [\d.e-]+ s", candidates[-1])
    assert told[-1].startswith("schedule:\n")


def with_loop(schedule, change):
    """Its steps, with a `change` to the inner loop."""

    def changed(nest):
        *before, outer = nest.steps
        body = tuple(change(x) if hasattr(x, "body") else x for x in outer.body)
        return nest._replace(steps=(*before, outer._replace(body=body)))

    return [changed(x) if type(x) is Nest else x for x in schedule.steps]


def with_whole_dim(loop):
    return loop._replace(body=(replace(loop.body[0], whole=frozenset({loop.dim})), *loop.body[1:]))


BROKEN_LOOPS = {
    "a block is larger than its dim": lambda x: x._replace(block=x.dim.size + 1),
    "a dim is cut twice": lambda x: x._replace(body=(x,)),
    "reads a virtual value that no job has made": lambda x: x._replace(body=x.body[1:]),
    "a loop does not make its own results": lambda x: x._replace(body=x.body[:-1]),
    "is cut along a dim that it needs whole": with_whole_dim,
}


def test_the_verifier_finds_broken_loops():
    schedule = online()
    verifier.check_steps(schedule.scope, with_loop(schedule, lambda loop: loop))
    for problem, change in BROKEN_LOOPS.items():
        with pytest.raises(AssertionError, match=problem):
            verifier.check_steps(schedule.scope, with_loop(schedule, change))
    with pytest.raises(AssertionError, match="reads what is not stored"):
        verifier.check_steps(schedule.scope, schedule.steps[::-1])
    with pytest.raises(AssertionError, match="a result is lost"):
        verifier.check_steps(schedule.scope, schedule.steps[:-1])


def test_the_verifier_finds_broken_jobs():
    job = jobs_in(next(x for x in online().steps if type(x) is Nest).steps)[0]
    for problem, broken in {
        "has dims of the wrong sizes": replace(job, seen=job.seen[::-1]),
        "loses a dim, but has no reducer": replace(job, reducer=None),
    }.items():
        with pytest.raises(AssertionError, match=f"`dot_general` {problem}"):
            verifier.check_graphs([SimpleNamespace(jobs=[job, broken])])


def test_the_verifier_finds_a_broken_rewrite():
    old = open_jaxpr(traced(lambda x: lax.reduce_sum(lax.sin(x), (0,)), (5,)))
    first, second = old.eqns
    for problem, new in {
        "reads a value too early": with_equations(old, [second, first]),
        "makes a value twice": with_equations(old, [first, first, second]),
        "has lost a result": with_equations(old, [first]),
        "has changed the type": with_equations(old, [first], first.outvars),
    }.items():
        with pytest.raises(AssertionError, match=f"mine {problem}"):
            verifier.check_rewrite("mine", old, new)
