"""Tracing a Python call, whatever its arguments and whatever it writes into them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from .._internals import current_trace, trace_of
from .graph import Program
from .parameters import hidden_in
from .skeletons import Skeleton, split
from .writes import Snapshot


class _Traced(NamedTuple):
    closed: Any
    """A jaxpr from the arguments' arrays to those of `outcome`."""
    outcome: Skeleton
    """The structure of the function's result, and of what it writes into its arguments."""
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

    with jax.allow_f16_reductions(True):  # or JAX would refuse the sums that we are to widen
        closed, (_, outcome) = jax.make_jaxpr(flat, return_shape=True)(*arrays)
    return _Traced(closed, outcome, faults)


def _holds_own_tracer(value: Any) -> bool:
    return current_trace() in map(trace_of, hidden_in(value, jax.core.Tracer, depth=8))


def trace_call(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    """The jaxpr of `fn(*args, **kwargs)`, and its arguments. Nothing in those is changed."""
    arrays, call = split((args, kwargs))
    return _trace(fn, arrays, call, linked=False).closed, arrays


def read_call(fn: Callable[..., Any], args: Any, kwargs: Any) -> Program:
    return Program(trace_call(fn, args, kwargs)[0])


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
