"""Tracing a Python call, and wrapping a function so that a changed program runs in its place."""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters.partial_eval import DynamicJaxprTracer

from .._compat import open_jaxpr
from .._internals import current_trace, trace_of
from .fingerprints import fingerprint
from .graph import Program
from .parameters import hidden_in
from .skeletons import Skeleton, keeping_identity, objects_in, split
from .states import state_key
from .statics import has_plain_bindings
from .writes import Snapshot

Run = Callable[[Program, Sequence[Any]], Sequence[Any]]
"""Evaluates a program, or one that is to replace it, on its arguments."""


class _Traced(NamedTuple):
    closed: Any
    """A jaxpr from the arguments' arrays to those of `outcome`."""
    outcome: Skeleton
    """The result, and the `Writes`."""
    faults: list[Exception]
    """Why running the program would not do all that the function does."""


def _trace(fn: Callable[..., Any], arrays: Sequence[Any], call: Skeleton, linked: bool) -> _Traced:
    faults: list[Exception] = []

    def flat(*tracers: Any) -> tuple[list[Any], Skeleton]:
        args, kwargs = arguments = call.fill(tracers, linked, inner=True)
        before = Snapshot(arguments)
        result = fn(*args, **kwargs)
        kept = result, before.writes(result)
        outputs, outcome = split(kept, linked)
        if lost := before.lost(kept):
            faults.append(
                ValueError(
                    f"would lose what its function writes into {', '.join(lost[:3])}. Return the "
                    "new value, or keep it in a dict, a list or a Flax NNX object."
                )
            )
        given = {static.key for static in call.statics}
        for static in outcome.statics:
            if not static.plain and static.key not in given and _holds_own_tracer(static.value):
                faults.append(
                    TypeError(
                        f"cannot return the arrays inside a {type(static.value).__name__}, which "
                        "is no pytree. Register it, as with `jax.tree_util.register_dataclass`."
                    )
                )
        return outputs, outcome

    with jax.allow_f16_reductions(True):  # they are what we look for
        closed, (_, outcome) = jax.make_jaxpr(flat, return_shape=True)(*arrays)
    return _Traced(closed, outcome, faults)


def _holds_own_tracer(value: Any) -> bool:
    return current_trace() in map(trace_of, hidden_in(value, jax.core.Tracer, depth=8))


def read_call(fn: Callable[..., Any], args: Any, kwargs: Any) -> Program:
    """The program of `fn(*args, **kwargs)`. Pytrees and NNX objects among these stay unchanged."""
    return Program(_trace(fn, *split((args, kwargs)), linked=False).closed)


def trace_whole(
    fn: Callable[..., Any], arrays: Sequence[Any], call: Skeleton, linked: bool, name: str
) -> tuple[Any, Skeleton]:
    """A jaxpr that does all that `fn` does, and the skeleton of its result and `Writes`."""
    try:
        closed, outcome, faults = _trace(fn, arrays, call, linked)
    except Exception as error:
        if type(error).__name__ != "TraceContextError":  # Flax's
            raise
        raise ValueError(
            f"{name} cannot update an NNX object that its function closes over. Pass it as an "
            "argument, or pass the state from `nnx.split` and return the new one."
        ) from error
    for fault in faults:
        raise type(fault)(f"{name} {fault}")
    return closed, outcome


@jax.tree_util.register_static
class _Token:
    pass


@jax.jit
def _token_for(arrays: Sequence[Any]) -> _Token:
    """Under `eval_shape`, one for each set of types and of the settings that a trace depends on."""
    return _Token()


class _Call(NamedTuple):
    """The last call of a function that has mutable arguments."""

    given: Hashable | None
    traced: Hashable = None
    outcome: Any = None
    closed: Any = None
    """The program to run. It is kept once two calls in a row, given the same, have traced alike."""


def _given(fn: Callable[..., Any], arrays: Sequence[Any], call: Skeleton) -> Hashable | None:
    """A key for all that the trace of a call can be seen to depend on."""
    state = state_key(fn, *(static.value for static in call.statics if not static.plain))
    if state is None or jax.config.values["jax_disable_jit"]:
        return None
    return state, call, _token_for.eval_shape(arrays)


def transformed(fn: Callable[..., Any], run: Run, name: str) -> Callable[..., Any]:
    """`fn`, with its program handed to `run`. `name` is the transform's, for messages."""

    def traced(arrays: list[Any], call: Skeleton) -> tuple[Any, Skeleton]:
        return trace_whole(fn, arrays, call, call.graph is not None, name)

    def in_line(arrays: list[Any], call: Skeleton) -> tuple[Sequence[Any], Skeleton]:
        closed, outcome = traced(arrays, call)
        return run(Program(closed), arrays), outcome

    @jax.jit
    def compiled(arrays: list[Any], call: Skeleton) -> tuple[Sequence[Any], Skeleton]:
        closed, outcome = traced(arrays, call)
        if any(any(e.params.get("donated_invars", ())) for e in open_jaxpr(closed).eqns):
            warnings.warn(
                f"{name} cannot donate the buffers that the `jit` inside it asks for. Put the "
                f"`jit` outside: `jax.jit(bx.{name}(step), donate_argnums=...)`.",
                stacklevel=1,
            )
        return run(Program(closed), arrays), outcome

    last = _Call(None)

    def step_by_step(arrays: list[Any], call: Skeleton) -> tuple[Sequence[Any], Skeleton]:
        nonlocal last
        before, given = last, _given(fn, arrays, call)
        if given is None:
            last = _Call(None)
            return in_line(arrays, call)
        if (now := before).given != given or now.closed is None:
            closed, outcome = traced(arrays, call)
            if any(isinstance(x, jax.core.Tracer) for x in closed.consts):
                return run(Program(closed), arrays), outcome
            last = now = _Call(given, fingerprint(closed), outcome)
            if now != before or _given(fn, arrays, call) != given:
                return run(Program(closed), arrays), outcome
            changed = jax.make_jaxpr(lambda arrays: run(Program(closed), arrays))(arrays)
            last = now = now._replace(closed=changed)
        return core.jaxpr_as_fun(now.closed)(*arrays), now.outcome

    reusable = has_plain_bindings(fn)

    @functools.wraps(fn, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        arguments = args, kwargs
        linked = bool(objects_in(arguments))
        with keeping_identity(linked):
            arrays, call = split(arguments, linked)
            # Inside a trace the equations join the caller's program as they are, locations and all.
            if any(isinstance(x, DynamicJaxprTracer) for x in arrays):
                outputs, outcome = in_line(arrays, call)
            elif reusable and all(static.plain for static in call.statics):
                outputs, outcome = compiled(arrays, call)
            else:
                outputs, outcome = step_by_step(arrays, call)
            # A constant comes out as a number, or from NumPy.
            outputs = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs]
            result, writes = outcome.fill(outputs, linked)
        writes.apply(arguments)
        return result

    return wrapper
