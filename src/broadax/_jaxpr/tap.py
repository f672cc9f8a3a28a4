"""Hearing of each operation as it happens, without changing what happens.

A `_Tap` is a trace without tracers: it tells a listener of each primitive, and hands that on to the
trace that was current before. A jitted function arrives as one primitive, with its jaxpr.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import jax
from jax.extend import core, linear_util, source_info_util

from .._compat import primitive_name
from . import locations
from .equations import assembled
from .graph import Program

source_info_util.register_exclusion(__file__)  # or JAX would place each equation in this file


class Event:
    """A primitive that is about to be applied. Ahead of time, its operands are only types."""

    def __init__(self, primitive: Any, operands: Sequence[Any], params: Any, outside: Any) -> None:
        self.primitive, self.operands, self.params = primitive, operands, params
        self.name = primitive_name(primitive)
        self._source = source_info_util.current()
        stack = self._source.name_stack
        self._stack = stack[len(outside) :] if stack[: len(outside)] == outside else stack
        """Without the transforms around the tap: inside a `vmap`, it sees unbatched shapes."""
        self.context = tuple(self._stack.stack)

    @functools.cached_property
    def call_site(self) -> locations.Frame | None:
        return locations.call_site(self._source.traceback) or self.callers()[0]

    @functools.cached_property
    def user_frame(self) -> locations.Frame:
        own = locations.user_frame(self._source.traceback)
        return own or locations.line_and_libraries(self.callers())[0]

    def callers(self) -> list[locations.Frame]:
        """While JAX runs a jaxpr, as for a backward pass, they start at its equation's line."""
        return [*locations.outside_jax(self._source.traceback), *locations.callers()]

    def program(self, located: bool) -> Program | None:
        """A program of this one equation, or `None` if its results have no type."""
        types = [
            x if isinstance(x, jax.core.AbstractValue) else jax.typeof(x) for x in self.operands
        ]
        try:
            results, _ = self.primitive.abstract_eval(*types, **self.params)
        except Exception:  # applying it will raise JAX's own error, if there is one
            return None
        inputs = list(map(core.Var, types))
        outputs = list(map(core.Var, results if self.primitive.multiple_results else [results]))
        source = source_info_util.SourceInfo(
            self._source.traceback if located else None, self._stack
        )
        eqn = core.new_jaxpr_eqn(
            inputs, outputs, self.primitive, self.params, core.no_effects, source
        )
        program = Program(assembled(inputs, [eqn], outputs), warns=False)
        if located:  # inside a custom rule that is being traced, the traceback ends short of it
            program.ops[0].call_site = self.call_site
        return program


Handover = Callable[[Any], None]
"""Is given what stands for a value on the other side. It must not keep the value alive."""


class Listener(Protocol):
    def hear(self, event: Event) -> Callable[[Sequence[Any]], None]:
        """Called before a primitive is applied. What it returns is then given the results."""

    def follow(self, value: Any) -> Handover:
        """For a value that is about to cross into or out of a custom rule or a `shard_map`."""


class _Line:
    """What the taps of one `tapped` block share."""

    def __init__(self, listener: Listener) -> None:
        self.listener: Listener | None = listener
        self.outside = source_info_util.current_name_stack()

    def follow(self, values: Sequence[Any]) -> list[Handover]:
        return list(map(self.listener.follow, values)) if self.listener else []


def _hand_over(handovers: Sequence[Handover], values: Sequence[Any]) -> None:
    for handover, value in zip(handovers, values, strict=False):
        handover(value)


class _Tap(jax.core.Trace):
    def __init__(self, parent: Any, line: _Line) -> None:
        self.parent_trace, self.line = parent, line
        self.requires_low = parent.requires_low

    @property
    def _weakref(self) -> Any:  # type: ignore[override]
        """JAX identifies a trace by this, for two readers.

        Flax and Haiku refuse to change state under another trace than the one that made it, so they
        must see the parent. `jit` must not, or it would take its shortcut past all traces.
        """
        asks = sys._getframe(1).f_code
        if asks is not core.get_opaque_trace_state.__code__:
            return _ANY_TAP
        return _untapped(self)._weakref

    def is_valid(self) -> bool:
        return True

    def stage_value(self, value: Any) -> Any:
        handovers, staged = self.line.follow([value]), self.parent_trace.stage_value(value)
        _hand_over(handovers, [staged])
        return staged

    def tell(self, primitive: Any, operands: Any, params: Any) -> Callable[[Sequence[Any]], None]:
        if self.line.listener is None:
            return lambda results: None
        return self.line.listener.hear(Event(primitive, operands, params, self.line.outside))

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        then = self.tell(primitive, operands, params)
        results = self.parent_trace.process_primitive(primitive, operands, params)
        then(results if primitive.multiple_results else [results])
        return results

    def _around(
        self,
        process: Callable[..., Any],
        functions: Sequence[Any],
        operands: Any,
        last: bool = False,
    ) -> Any:
        """Calls `process` with `functions` tapped too. The parent runs one of them.

        The operands are its first arguments. The results are the first that it returns, or the
        `last`, behind the residuals of a `custom_vjp`.
        """
        line, going_in, coming_out = self.line, self.line.follow(operands), list[Handover]()

        def run(function: Any, *args: Any) -> Any:
            _hand_over(going_in, [x for x in args if not isinstance(x, bool)])
            with _tapping(line):
                results = function(*args)
            coming_out[:] = line.follow(results)
            return results

        def wrapped(function: Any) -> Any:
            if isinstance(function, linear_util.WrappedFun):
                return linear_util.transformation2(run)(function)
            return functools.partial(run, function)

        results = process(*map(wrapped, functions))
        _hand_over(coming_out[-len(results) :] if last else coming_out, results)
        return results

    def process_custom_jvp_call(self, p: Any, fun: Any, jvp: Any, xs: Any, /, **params: Any) -> Any:
        process = self.parent_trace.process_custom_jvp_call
        return self._around(lambda *fs: process(p, *fs, xs, **params), [fun, jvp], xs)

    def process_custom_vjp_call(
        self, p: Any, fun: Any, fwd: Any, bwd: Any, xs: Any, /, **params: Any
    ) -> Any:
        process = self.parent_trace.process_custom_vjp_call
        return self._around(lambda *fs: process(p, *fs, bwd, xs, **params), [fun, fwd], xs, True)

    def process_shard_map(self, p: Any, fun: Any, xs: Any, /, **params: Any) -> Any:
        process = self.parent_trace.process_shard_map
        return self._around(lambda f: process(p, f, xs, **params), [fun], xs)

    def process_call(self, p: Any, fun: Any, xs: Any, params: Any, /) -> Any:
        return self._around(lambda f: self.parent_trace.process_call(p, f, xs, params), [fun], xs)


_ANY_TAP = weakref.ref(_Tap)


def _untapped(trace: Any) -> Any:
    while isinstance(trace, _Tap):
        trace = trace.parent_trace
    return trace


def _current() -> Any:
    with core.take_current_trace() as trace:
        return trace


def _tapping(line: _Line) -> Any:
    return core.set_current_trace(_Tap(_current(), line))


@functools.cache
def _let_meshes_be_set() -> None:
    """`set_mesh` and `get_mesh` refuse to run under any trace, so they are run beneath the taps."""

    def beneath(function: Any) -> Any:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with core.set_current_trace(_untapped(_current())):
                return function(*args, **kwargs)

        return wrapper

    jax.set_mesh.__init__ = beneath(jax.set_mesh.__init__)  # type: ignore[method-assign]
    jax.sharding.get_mesh = beneath(jax.sharding.get_mesh)


@functools.cache
def _hear_of_lowering() -> None:
    """What is compiled ahead of time runs past all traces, so its lowering is heard as a call."""
    lower = jax.stages.Traced.lower

    @functools.wraps(lower)
    def wrapper(traced: Any, *args: Any, **kwargs: Any) -> Any:
        trace = _current()
        while isinstance(trace, _Tap):
            jaxpr = traced.jaxpr
            trace.tell(core.primitives.closed_call_p, jaxpr.in_avals, {"call_jaxpr": jaxpr})
            trace = trace.parent_trace
        return lower(traced, *args, **kwargs)

    jax.stages.Traced.lower = wrapper  # type: ignore[assignment, method-assign]


@contextmanager
def tapped(listener: Listener) -> Iterator[None]:
    """Tells `listener` of this thread's operations. Rules that JAX runs later are not heard."""
    _let_meshes_be_set()
    _hear_of_lowering()
    line = _Line(listener)
    try:
        with _tapping(line):
            yield
    finally:
        line.listener = None
