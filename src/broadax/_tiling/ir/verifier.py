"""The invariants of the IR, which the pipeline checks after each stage if `ENABLED`."""

from collections.abc import Iterable
from typing import Any

from jax import lax

from ..._compat import open_jaxpr
from ..._jaxpr.equations import variables_in
from ..._jaxpr.graph import Op, Scope, Value, top_of
from .jobs import Job, Sizes, Tensor, extent, flat, makers_in
from .loops import Nest, Step, jobs_in
from .naming import Graph

ENABLED = False
"""The tests set it."""


def _require(holds: object, problem: str, job: Job | None = None) -> None:
    if not holds:
        raise AssertionError(f"invalid IR: {f'`{job.op.name}` ' if job else ''}{problem}")


def check_rewrite(name: str, old: Any, new: Any) -> None:
    """The jaxpr keeps its type, and makes each variable once, before that is read."""
    if not ENABLED:
        return
    old, new = open_jaxpr(old), open_jaxpr(new)
    made = {*new.constvars, *new.invars}
    for eqn in new.eqns:
        _require(made.issuperset(variables_in(eqn.invars)), f"{name} reads a value too early")
        _require(made.isdisjoint(eqn.outvars), f"{name} makes a value twice")
        made.update(eqn.outvars)
    _require(made.issuperset(variables_in(new.outvars)), f"{name} has lost a result")
    before, after = ([(x.shape, x.dtype) for x in top_of(each).outputs] for each in (old, new))
    _require(before == after and old.invars == new.invars, f"{name} has changed the type")


def check_graphs(graphs: Iterable[Graph]) -> None:
    """The dims of each job fit the shapes of its operation."""
    for job in (job for graph in graphs for job in graph.jobs) if ENABLED else ():
        arrays = (*job.op.operands, *job.op.results), (*job.seen, *(x.axes for x in job.results))
        for x, axes in zip(*arrays, strict=True):
            # A gather sees an index that is only repeated once.
            fits = tuple(extent(axis, {}) for axis in axes) == x.shape
            _require(fits or job.op.primitive is lax.gather_p, "has dims of the wrong sizes", job)
            _require(len(set(flat(axes))) == len(flat(axes)), "has one dim on two axes", job)
        _require(job.reducer or not job.reduced, "loses a dim, but has no reducer", job)


def check_steps(scope: Scope, steps: Iterable[Any]) -> None:
    """Each step reads only what is stored by then, and the results are stored at the end."""
    if not ENABLED:
        return
    stored = {*scope.constants, *scope.inputs}
    for step in steps:
        if isinstance(step, Op):
            read, made = step.operands, step.results
        else:
            read, made = check_nest(step), [x.value for job in step.sinks for x in job.results]
        _require(all(x in stored or x.is_literal for x in read), "a step reads what is not stored")
        stored.update(made)
    _require(all(x in stored or x.is_literal for x in scope.outputs), "a result is lost")


def check_nest(nest: Nest) -> list[Value]:
    """Gives the values that it reads from memory."""
    read: list[Value] = []

    def walk(steps: Iterable[Step], cut: Sizes, at_hand: set[Tensor], totals: set[Tensor]) -> None:
        for step in steps:
            if isinstance(step, Job):
                _require(step.whole.isdisjoint(cut), "is cut along a dim that it needs whole", step)
                for x in set(step.operands) - at_hand:
                    _require(not x.computed, "reads a virtual value that no job has made", step)
                    read.append(x.value)
                is_share = not cut.keys().isdisjoint(step.reduced)
                _require(not is_share or step.results[0] in totals, "has no total", step)
                at_hand.update(() if is_share else step.results)
                continue
            _require(0 < step.block <= step.dim.size, "a block is larger than its dim")
            _require(step.dim not in cut, "a dim is cut twice")
            _require(not step.sweep or step.block % step.sweep.folds == 0, "folds are uneven")
            copies = dict(step.rounds.copies if step.rounds else ())
            sinks, made = makers_in(step.sinks).keys(), makers_in([*jobs_in(step.body), *copies])
            _require(sinks <= made.keys(), "a loop does not make its own results")
            lagged = {x for jobs in step.lagged for x in makers_in(jobs)}
            walk(step.body, {**cut, step.dim: step.block}, at_hand | lagged, totals | sinks)
            at_hand.update(x for x in sinks if cut.keys().isdisjoint(made[x].reduced))

    walk(nest.steps if ENABLED else (), {}, set(), set())
    return read
