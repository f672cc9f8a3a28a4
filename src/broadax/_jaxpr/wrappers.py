"""Wrapping a function so that a changed program runs in its place."""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters.partial_eval import DynamicJaxprTracer

from .._compat import open_jaxpr
from .._internals import PMAP_FILE, is_from_debug_nans
from . import locations
from .calls import trace_whole
from .fingerprints import fingerprint
from .parameters import Eqn, jaxprs_in
from .skeletons import Skeleton, keeping_identity, objects_in, split
from .states import state_key
from .statics import has_plain_bindings

Run = Callable[[Any, Sequence[Any]], Sequence[Any]]
"""Evaluates a closed jaxpr, or one that is to replace it, on its arguments."""
Outcome = tuple[Sequence[Any], Skeleton]


def _is_debugging() -> bool:
    switches = "jax_disable_jit", "jax_debug_nans", "jax_debug_infs"
    return any(getattr(jax.config, switch) for switch in switches)


def _names_an_axis(eqn: Eqn) -> bool:
    """Whether it is or holds a collective."""
    own = "axis_name" in eqn.params or any(type(a) is not int for a in eqn.params.get("axes", ()))
    inner = (x for _, jaxpr in jaxprs_in(eqn.params) for x in open_jaxpr(jaxpr).eqns)
    return own or any(map(_names_an_axis, inner))


def _check_processes(closed: Any, name: str) -> None:
    """Inside any trace, JAX runs a `pmap` on this process's devices alone."""
    for eqn in open_jaxpr(closed).eqns:
        files = (code.co_filename for code in locations.inside_jax(eqn.source_info.traceback))
        if PMAP_FILE in files and jax.process_count() > 1 and _names_an_axis(eqn):
            raise ValueError(
                f"{name} cannot go around a `pmap` whose collectives reach other processes, since "
                f"they would be left out. Put it inside: `jax.pmap(bx.{name}(step))`."
            )


def _check_donation(closed: Any, name: str) -> None:
    if any(any(eqn.params.get("donated_invars", ())) for eqn in open_jaxpr(closed).eqns):
        warnings.warn(
            f"{name} cannot donate the buffers that the `jit` inside it asks for. Put the "
            f"`jit` outside: `jax.jit(bx.{name}(step), donate_argnums=...)`.",
            stacklevel=1,
        )


@jax.tree_util.register_static
class _Token:
    pass


@jax.jit
def _token_for(arrays: Sequence[Any]) -> _Token:
    """Lets JAX's own cache tell calls apart: a new token for new types, or new JAX settings."""
    return _Token()


class _LastCall(NamedTuple):
    """What is kept of the last call with mutable arguments, so that the next may skip tracing."""

    given: Hashable = None
    """A key for all that its trace can be seen to depend on."""
    traced: Hashable = None
    """The fingerprint of its jaxpr."""
    outcome: Any = None
    changed: Any = None
    """The jaxpr to run. It is kept once two calls in a row, given the same, have traced alike."""


class _Transform:
    """The three ways to call `fn` with its program handed to `run`."""

    def __init__(self, fn: Callable[..., Any], run: Run, name: str) -> None:
        self.fn, self.run, self.name = fn, run, name
        self.last = _LastCall()

    def _traced(self, arrays: list[Any], call: Skeleton) -> tuple[Any, Skeleton]:
        return trace_whole(self.fn, arrays, call, call.graph is not None, self.name)

    def in_line(self, arrays: list[Any], call: Skeleton) -> Outcome:
        """Inside a trace the equations join the caller's program as they are, locations and all."""
        closed, outcome = self._traced(arrays, call)
        return self.run(closed, arrays), outcome

    def compiled(self, arrays: list[Any], call: Skeleton) -> Outcome:
        """To be jitted, for plain arguments."""
        closed, outcome = self._traced(arrays, call)
        _check_processes(closed, self.name)
        _check_donation(closed, self.name)
        return self.run(closed, arrays), outcome

    def _given(self, arrays: list[Any], call: Skeleton) -> Hashable:
        state = state_key(self.fn, *(static.value for static in call.statics if not static.plain))
        return (
            None
            if state is None or _is_debugging()
            else (state, call, _token_for.eval_shape(arrays))
        )

    def step_by_step(self, arrays: list[Any], call: Skeleton) -> Outcome:
        """For mutable arguments, whose arrays a compiled program would hold as constants."""
        last, given = self.last, self._given(arrays, call)
        if last.changed is None or last.given != given:
            closed, outcome = self._traced(arrays, call)
            _check_processes(closed, self.name)
            run = functools.partial(self.run, closed)
            known = given and not any(isinstance(x, jax.core.Tracer) for x in closed.consts)
            self.last = now = (
                _LastCall(given, fingerprint(closed), outcome) if known else _LastCall()
            )
            if not known or now != last or self._given(arrays, call) != given:
                return run(arrays), outcome
            self.last = last = now._replace(changed=jax.make_jaxpr(run)(arrays))
        return core.jaxpr_as_fun(last.changed)(*arrays), last.outcome


def transformed(fn: Callable[..., Any], run: Run, name: str) -> Callable[..., Any]:
    """`fn`, with its program handed to `run`. `name` is the transform's, for messages."""
    transform, reusable = _Transform(fn, run, name), has_plain_bindings(fn)
    compiled = jax.jit(transform.compiled)

    def changed(*arguments: Any) -> Any:
        linked = bool(objects_in(arguments))
        with keeping_identity(linked):
            arrays, call = split(arguments, linked)
            if any(isinstance(x, DynamicJaxprTracer) for x in arrays):
                outputs, outcome = transform.in_line(arrays, call)
            elif reusable and all(static.plain for static in call.statics):
                outputs, outcome = compiled(arrays, call)
            else:
                outputs, outcome = transform.step_by_step(arrays, call)
            # A constant comes out as a number, or from NumPy.
            outputs = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs]
            result, writes = outcome.fill(outputs, linked)
        writes.apply(arguments)
        return result

    @functools.wraps(fn, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return changed(args, kwargs)
        except Exception as error:
            if not (is_from_debug_nans(error) and _is_debugging()):
                raise
            found = error
        fn(*args, **kwargs)  # as `jit` does it: to raise at the operation, with the user's stack
        raise found

    return wrapper
