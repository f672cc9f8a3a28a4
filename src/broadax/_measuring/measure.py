"""`measure`: running a function as it is, in float32, under `precise`, and with probes."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend import core

from .._drawing.words import place
from .._integers.arguments import check_callable
from .._jaxpr.effects import outside_effects, without_debugging
from .._jaxpr.graph import Program
from .._jaxpr.replay import Gauge, replay
from .._precision.choice import Choice
from .._precision.flow import narrow
from .._precision.kinds import DEFAULT_KINDS, KINDS
from .._precision.precise import choice_for
from .._precision.site import Site
from .._precision.widening import widened
from .measurement import Accumulation, Measurement, badness
from .norms import Distance, compare, overflows_early, together
from .observed import Observed, lowered, observe
from .overflow import Overflows, upstream
from .probes import Probes, sites_of
from .reference import Reference
from .verdict import LARGE, Overflow, Row, outputs_of, summary

_compare = jax.jit(compare)


class _Runs:
    """Runs the forms of one program, one at a time. Only the reference's outputs are kept."""

    def __init__(self, observed: Observed) -> None:
        self.observed = observed
        self.paths = [*observed.returned, *observed.written]
        self.program = Program(observed.closed)
        for op in outside_effects(self.program):
            filename, lineno = op.place()
            raise ValueError(
                f"measure runs its function several times, and would repeat the effect of "
                f"`{op.name}` at {filename}:{lineno}. Measure the function without it."
            )
        plain = lowered(self.program, observed.arrays)
        closed = plain.top.body.jaxpr
        self.quiet = Program(without_debugging(closed)) if closed.effects else plain
        """What the reference and the gauges are made from."""
        self.reference = Reference(self.quiet.top.body.jaxpr)
        self.exact: Sequence[jax.Array] = ()
        self.known: list[tuple[Choice, list[Distance]]] = []

    def call(self, fn: Callable[..., Any]) -> Any:
        compiled = jax.jit(fn, compiler_options=self.observed.options)
        return jax.block_until_ready(compiled(*self.observed.arrays))

    def outputs(self, closed: Any) -> Sequence[jax.Array]:
        return self.call(core.jaxpr_as_fun(closed))[: len(self.paths)]

    def distances(self, outputs: Sequence[jax.Array]) -> list[Distance]:
        return list(map(together, jax.device_get(list(map(_compare, outputs, self.exact)))))

    def stock(self) -> list[Distance]:
        ops = self.quiet.ops
        has_narrow = any(narrow(value) for op in ops for value in (*op.operands, *op.results))
        if has_narrow:
            self.exact = self.outputs(self.reference.closed)
        outputs = self.outputs(self.observed.closed)
        self.exact = self.exact or outputs
        self.known.append((Choice(set(), set()), self.distances(outputs)))
        return self.known[0][1]

    def precise(self, forward: bool, kinds: Collection[str] = DEFAULT_KINDS) -> list[Distance]:
        choice = choice_for(self.program, forward, kinds)
        for other, distances in self.known:
            if other == choice:
                return distances
        distances = self.distances(self.outputs(without_debugging(widened(self.program, choice))))
        self.known.append((choice, distances))
        return distances

    def read(self, gauge: Gauge) -> dict[int, Any]:
        return jax.device_get(self.call(partial(replay, self.quiet, gauge))) if gauge.shapes else {}


def _probed(runs: _Runs) -> list[tuple[Site, float]]:
    """The sites with their errors, worst first."""
    probes = Probes(sites_of(runs.quiet))
    errors = (d.error if d else math.nan for d in probes.distances(runs.read(probes)))
    pairs = [(s, e) for s, e in zip(probes.sites, errors, strict=True) if s.narrow or e == math.inf]
    return sorted(pairs, key=lambda pair: badness(pair[1]), reverse=True)


def _overflow(
    runs: _Runs, rows: Sequence[Row], sites: Sequence[tuple[Site, float]]
) -> Overflow | None:
    """Looking beyond the sites takes a run of its own, so there has to be a reason."""
    program = runs.quiet
    pairs = list(zip(program.top.outputs, rows, strict=False))
    lost = [value for value, row in pairs if row.stock.overflows]
    suspect = [value for value, row in pairs if min(row.stock.error, row.forward.error) > LARGE]
    short = any(narrow(v) and overflows_early(v.dtype) for op in program.ops for v in op.results)
    used = upstream(program.top.outputs)
    infinite = [site for site, error in sites if error == math.inf and site.total in used]
    if lost or (suspect and short):
        gauge = Overflows(program)
        if op := gauge.origin(runs.read(gauge), lost or suspect, hidden=not lost):
            infinite = [site for site in infinite if op in site.nodes]
            if not infinite:
                return Overflow(op.results[0].dtype, f"`{op.name}`", place(*op.place()))
    return next((Overflow(s.total.dtype, s.what, place(*s.op.place())) for s in infinite), None)


def measure(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Measurement:
    """How far `fn(*args, **kwargs)` is from the same program in float32, and why.

    The reference has the same inputs and random draws, with every narrower float in float32. The
    outputs' errors come from the program as `jit` compiles it, with and without `precise`. Each
    accumulation's error comes from one more run, which adds its terms in float32 beside it.

    It takes the functions and arguments that `precise` takes, runs on the arguments' devices, and
    leaves the arguments as they were, donated or not. It compiles and runs up to five programs,
    and two more after an overflow. Prints and debug callbacks run once.

    Args:
        fn: The function to measure, such as `jax.grad(loss)` or a whole training step.
        *args: Its arguments. The errors depend on their values, so give real ones.
        **kwargs: Its keyword arguments.

    Raises:
        TypeError: If an argument is a tracer or a `jax.ShapeDtypeStruct`.
        ValueError: If `fn` gives no float array, or has an effect such as an `io_callback`.

    Examples:
        >>> table = jnp.ones((4, 2), jnp.bfloat16)
        >>> gradient = jax.grad(lambda table: table[jnp.zeros(1024, int)].sum())
        >>> measurement = bx.measure(gradient, table)
        >>> (output,), (site,) = measurement.outputs, measurement.sites
        >>> round(output.error, 2), output.precise_error, site.kind, site.terms
        (0.75, 0.0, 'scatter', 1024)
    """
    check_callable(fn, "measure")
    with jax.allow_f16_reductions(True):  # they are what we measure
        runs = _Runs(observe(fn, args, kwargs))
        stock, precise, forward = runs.stock(), runs.precise(False), runs.precise(True)
        devices = set().union(*(x.devices() for x in runs.exact))
        # A matmul adds in float32. Its result is added again only across devices, but may overflow.
        narrow_results = len(devices) > 1 or any(d.overflows for d in forward)
        matmul = runs.precise(False, KINDS) if narrow_results else precise
        rows = list(map(Row, runs.paths, stock, precise, forward, matmul))
        runs.exact = ()
        probed = _probed(runs)
        overflow = _overflow(runs, rows, probed)
    sites = [
        Accumulation(site.kind, *site.op.place(), site.terms, site.backward, error)
        for site, error in probed
    ]
    unprobed = sum(math.isnan(site.error) for site in sites)
    said = summary(rows, overflow, runs.reference.opaque, unprobed)
    outputs = outputs_of(rows)[: len(runs.observed.returned)]
    return Measurement(outputs, sites, devices.pop().device_kind, said)
