"""`plan`: what `fast` does to each large array of a function, with XLA's own figures."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain, compress
from typing import Any

import jax
from jax import lax
from jax.extend import core

from ..._compat import open_jaxpr
from ..._integers.arguments import check_callable
from ..._internals import with_other_jaxpr
from ..._jaxpr import locations
from ..._jaxpr.calls import trace_call
from ..._jaxpr.equations import variables_in, with_equations
from ..._jaxpr.graph import Program, top_of
from ..._jaxpr.inlining import inlined, is_plain_call
from ..._jaxpr.primitives import run_p
from ..._jaxpr.wiring import bodies_of
from ..analysis.precheck import fits_a_run, obstacle
from ..options import Options
from ..report import log
from ..report.decisions import Decision, at, other_chains
from ..report.figures import figures_of
from ..report.summary import Intermediate, Plan
from ..targets import target_for
from .fast import SWITCHED_OFF, with_runs

OUTSIDE = "is computed outside `fast`"
_JITTED = jax.jit(lambda: None)


def plan(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """What `fast` does to `fn(*args, **kwargs)`. It is traced and compiled, twice, and never run.

    Args:
        fn: A plain function, which is planned as `fast(fn)`. Or one that holds calls of `fast`,
            which is planned as it is, with their `max_bytes`. To see a backward pass too, give
            `jax.grad(fn)`. A jitted one keeps that `jit`'s donation, shardings and options.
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
    shardings = [getattr(x, "sharding", None) for x in jax.tree.leaves((args, kwargs))]
    meshes = [x.mesh for x in shardings if isinstance(x, jax.sharding.NamedSharding)]
    mesh = meshes[0].abstract_mesh if meshes else None
    unset = mesh is not None and jax.sharding.get_abstract_mesh().empty
    with jax.sharding.use_abstract_mesh(mesh) if unset else nullcontext():  # type: ignore[arg-type]
        with SWITCHED_OFF(True):
            stock = figures_of(_traced(fn, args, kwargs).lower())
        traced = _traced(fn, args, kwargs)
        closed = traced.jaxpr
        # A new jaxpr is lowered anew, and so tells of its arrays, whatever JAX has cached.
        if options := _options_in(closed):
            closed = with_equations(closed, open_jaxpr(closed).eqns)
        else:
            closed = with_runs(closed, None)
        with log.recording() as decisions:
            ours = figures_of(with_other_jaxpr(traced, closed).lower())
    given = (x.devices.flat for x in meshes if isinstance(x, jax.sharding.Mesh))
    device = ours.device or stock.device or next(iter(next(given, jax.devices())))
    given_bounds = [x.max_bytes for x in options] or [None]
    least = min(target_for(device.platform, x).bounds.tile for x in given_bounds)
    with log.recording() as others:
        log.tell(_outside_runs(closed, least), Options(None))
    entries = {_key(x): x for x in (_entry(decision, here) for decision in decisions + others)}
    ranked = sorted(entries.values(), key=lambda entry: -entry.nbytes)
    first = ours.scratch, stock.scratch, tuple(ranked), device.device_kind
    prices = ours.peak, stock.peak, ours.flops, stock.flops
    return Plan(*first, *prices, _caveats=(ours.why, stock.why))


def _options_in(closed: Any) -> list[Options]:
    ops = Program(closed, warns=False).ops
    return [op.eqn.params["options"] for op in ops if op.primitive is run_p]


def _traced(fn: Callable[..., Any], args: Any, kwargs: Any) -> jax.stages.Traced:
    """The program that the user would run, with all that its `jit` asks for."""
    if isinstance(fn, partial):
        return _traced(fn.func, (*fn.args, *args), fn.keywords | kwargs)
    if type(fn) is type(_JITTED):
        return fn.trace(*args, **kwargs)  # type: ignore[attr-defined]
    closed, arrays = trace_call(fn, args, kwargs)
    jaxpr, donated = open_jaxpr(closed), set[Any]()
    for eqn in jaxpr.eqns:  # a library's wrapper, such as `filter_jit`, has its `jit` inside
        donated.update(variables_in(compress(eqn.invars, eqn.params.get("donated_invars", ()))))
    numbers = [i for i, var in enumerate(jaxpr.invars) if var in donated]
    jitted = jax.jit(core.jaxpr_as_fun(closed), keep_unused=True, donate_argnums=numbers)
    return jitted.trace(*arrays)


def _outside_runs(jaxpr: Any, least: int) -> Iterator[Decision]:
    """No lowering tells of these: what a `scan` stacks, what is sharded, and all outside `fast`."""
    ops = [op for op in top_of(inlined(jaxpr, is_plain_call)).ops if op.primitive is not run_p]
    nesting = [op for op in ops if bodies_of(op.eqn) and not fits_a_run(op.eqn)]
    plain = (op for op in ops if op.primitive is lax.scan_p or op not in nesting)
    for decision in other_chains(plain, (), least, Options(None)):
        eqn = decision.value.op.eqn
        reason = OUTSIDE if fits_a_run(eqn) else obstacle(eqn) or f"is made whole by {at(eqn)}"
        yield decision._replace(cause=reason)
    for body in (body for op in nesting for body in bodies_of(op.eqn)):
        yield from _outside_runs(body.jaxpr, least)


def _entry(decision: Decision, callers: Sequence[locations.Frame]) -> Intermediate:
    value, _, reason, tile, *_ = decision
    line, libraries = locations.line_and_libraries(chain(value.op.frames(), callers))
    return Intermediate(
        value.shape,
        value.dtype,
        value.nbytes,
        *locations.file_and_line(line),
        locations.function_name(libraries[0]) if libraries else None,
        tile,
        reason.removeprefix("is ") if isinstance(reason, str) else None,
        decision.share,
        saving=decision.saving,
        live=next((x.live for x in decision.skips if x), None),
    )


def _key(entry: Intermediate) -> tuple[Any, ...]:
    """A forward and a backward pass may cut one array in two ways."""
    return entry.shape, entry.dtype, entry.filename, entry.lineno, entry.library, entry.reason
