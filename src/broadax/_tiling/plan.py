"""`plan`: what `fast` does to each large array of a function, with XLA's own figures."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import jax
from jax import lax
from jax.extend import core

from .._integers.arguments import check_callable
from .._jaxpr import locations
from .._jaxpr.calls import trace_call
from .._jaxpr.graph import Program, top_of
from .._jaxpr.inlining import inlined, is_plain_call
from .._jaxpr.primitives import run_p
from .._jaxpr.wiring import bodies_of
from . import log
from .bounds import bounds_for
from .decisions import Decision, at, other_chains
from .fast import SWITCHED_OFF, fast
from .glance import fits_a_run, obstacle
from .growth import maker_of, stored_bytes
from .report import Intermediate, Plan
from .terms import Terms

OUTSIDE = "is computed outside `fast`"


def plan(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """What `fast` does to `fn(*args, **kwargs)`. It is traced and compiled, twice, and never run.

    Args:
        fn: A plain function, which is planned as `fast(fn)`. Or one that holds calls of `fast`,
            which is planned as it is, with their `max_bytes`. To see a backward pass too, give
            `jax.grad(fn)`.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array, and its sharding may
            name devices that are not there.
        **kwargs: Its keyword arguments.

    Examples:
        >>> def nearest(x, y):
        ...     return ((x[:, None] - y) ** 2).sum(-1).argmin(1)
        >>> points = jax.ShapeDtypeStruct((100_000, 3), jnp.float32)
        >>> (pairs,) = bx.plan(nearest, points, points).arrays
        >>> pairs.shape, pairs.tiled
        ((100000, 100000, 3), True)
    """
    check_callable(fn, "plan")
    here = locations.callers()
    meshes = (
        getattr(getattr(x, "sharding", None), "mesh", None) for x in jax.tree.leaves((args, kwargs))
    )
    mesh = next((x.abstract_mesh for x in meshes if x is not None), None)
    unset = mesh is not None and jax.sharding.get_abstract_mesh().empty
    with jax.sharding.use_abstract_mesh(mesh) if unset else nullcontext():  # type: ignore[arg-type]
        with SWITCHED_OFF(True):
            stock, _ = _compiled(*trace_call(fn, args, kwargs))
        closed, arrays = trace_call(fn, args, kwargs)
        if not (terms := _terms_in(closed)):
            closed, arrays = trace_call(fast(core.jaxpr_as_fun(closed)), arrays, {})
        with log.recording() as decisions:
            scratch, device = _compiled(closed, arrays)
    least = min(
        bounds_for(x.max_bytes, device.platform == "cpu").tile for x in terms or [Terms(None)]
    )
    with log.recording() as others:
        log.tell(_outside_runs(closed, least), Terms(None))
    entries = {_key(x): x for x in (_entry(decision, here) for decision in decisions + others)}
    ranked = sorted(entries.values(), key=lambda entry: -entry.nbytes)
    return Plan(scratch, stock, tuple(ranked), device.device_kind)


def _terms_in(closed: Any) -> list[Terms]:
    ops = Program(closed, warns=False).ops
    return [op.eqn.params["terms"] for op in ops if op.primitive is run_p]


def _compiled(closed: Any, arrays: Sequence[Any]) -> tuple[int, Any]:
    """The program's scratch, and one of its devices."""
    compiled = jax.jit(core.jaxpr_as_fun(closed), keep_unused=True).lower(*arrays).compile()
    analysis: Any = compiled.memory_analysis()
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    devices = (device for sharding in shardings for device in sharding.device_set)
    return analysis.temp_size_in_bytes, next(devices, None) or jax.devices()[0]


def _outside_runs(jaxpr: Any, least: int) -> Iterator[Decision]:
    """No lowering tells of these: what a `scan` stacks, what is sharded, and all outside `fast`."""
    ops = [op for op in top_of(inlined(jaxpr, is_plain_call)).ops if op.primitive is not run_p]
    plain = (
        op
        for op in ops
        if op.primitive is lax.scan_p or fits_a_run(op.eqn) or not bodies_of(op.eqn)
    )
    for decision in other_chains(plain, (), least, Terms(None)):
        eqn = maker_of(decision.value).eqn
        reason = OUTSIDE if fits_a_run(eqn) else obstacle(eqn) or f"is made whole by {at(eqn)}"
        yield decision._replace(cause=reason)
    for op in ops:
        for body in () if fits_a_run(op.eqn) else bodies_of(op.eqn):
            yield from _outside_runs(body.jaxpr, least)


def _entry(decision: Decision, callers: Sequence[locations.Frame]) -> Intermediate:
    value, _, reason, tile, _ = decision
    line, libraries = locations.line_and_libraries(chain(maker_of(value).frames(), callers))
    return Intermediate(
        value.shape,
        value.dtype,
        stored_bytes(value),
        *locations.file_and_line(line),
        locations.function_name(libraries[0]) if libraries else None,
        tile,
        reason.removeprefix("is ") if isinstance(reason, str) else None,
    )


def _key(entry: Intermediate) -> tuple[Any, ...]:
    """A forward and a backward pass may cut one array in two ways."""
    return entry.shape, entry.dtype, entry.filename, entry.lineno, entry.library, entry.reason
