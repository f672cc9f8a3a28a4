"""Hearing of each operation as it happens, without changing what happens.

A `_Tap` is a trace without tracers: it tells a listener of each primitive, and hands that on to the
trace that was current before. A jitted function arrives as one primitive, with its jaxpr.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import jax
from jax.extend import core, linear_util, source_info_util

from .._internals import HiddenTrace, call_before_lowering, current_trace
from . import locations
from .equations import assembled
from .graph import Program

source_info_util.register_exclusion(__file__)  # or JAX would place each equation in this file


class Event:
    """A primitive that is about to be applied. Ahead of time, its operands are only types."""

    def __init__(self, primitive: Any, operands: Sequence[Any], params: Any, outside: Any) -> None:
        self.primitive, self.operands, self.params = primitive, operands, params
        self._source, self._outside = source_info_util.current(), outside

    @functools.cached_property
    def name_stack(self) -> Any:
        """Without the transforms around the tap: inside a `vmap`, it sees unbatched shapes."""
        stack, count = self._source.name_stack, len(self._outside)
        return stack[count:] if stack[:count] == self._outside else stack

    @functools.cached_property
    def call_site(self) -> locations.Frame:
        return locations.call_site(self._source.traceback) or self.callers()[0]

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
            self._source.traceback if located else None, self.name_stack
        )
        eqn = core.new_jaxpr_eqn(
            inputs, outputs, self.primitive, self.params, core.no_effects, source
        )
        program = Program(assembled(inputs, [eqn], outputs), warns=False)
        if located:  # inside a custom rule that is being traced, the traceback ends short of it
            program.ops[0].call_site = self.call_site
        return program


Handover = Callable[[Any], None]
"""Is given the new tracer that JAX makes for a value, as when that enters a custom rule. It must
not keep the value alive."""


class Listener(Protocol):
    def hear(self, event: Event) -> Callable[[Sequence[Any]], None]:
        """Called before a primitive is applied. What it returns is then given the results."""

    def follow(self, value: Any) -> Handover:
        """For a value that is about to cross into or out of a custom rule or a `shard_map`."""


class _Block:
    """The state of one `with tapped():` block."""

    def __init__(self, listener: Listener) -> None:
        self.listener: Listener | None = listener
        """`None` once the block has ended."""
        self.outside = source_info_util.current_name_stack()

    def is_concerned(self) -> bool:
        """A thread's asyncio tasks share its taps. One with its own blocks tells only those."""
        around = [block for block in _ENTERED.get() if block.listener]
        return self in around or not around

    def follow(self, values: Sequence[Any]) -> list[Handover]:
        return list(map(self.listener.follow, values)) if self.listener else []


_ENTERED: ContextVar[frozenset[_Block]] = ContextVar("broadax", default=frozenset())


def _hand_over(handovers: Sequence[Handover], values: Sequence[Any]) -> None:
    for handover, value in zip(handovers, values, strict=False):
        handover(value)


class _Tap(HiddenTrace):
    def __init__(self, block: _Block) -> None:
        super().__init__(current_trace())
        self.block = block

    def stage_value(self, value: Any) -> Any:
        handovers, staged = self.block.follow([value]), self.parent_trace.stage_value(value)
        _hand_over(handovers, [staged])
        return staged

    def tell(self, primitive: Any, operands: Any, params: Any) -> Callable[[Sequence[Any]], None]:
        if self.block.listener is None or not self.block.is_concerned():
            return lambda results: None
        return self.block.listener.hear(Event(primitive, operands, params, self.block.outside))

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
        block, going_in, coming_out = self.block, self.block.follow(operands), list[Handover]()

        def run(function: Any, *args: Any) -> Any:
            _hand_over(going_in, [x for x in args if not isinstance(x, bool)])
            with core.set_current_trace(_Tap(block)):
                results = function(*args)
            coming_out[:] = block.follow(results)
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


def _hear_of_lowering(traced: jax.stages.Traced) -> None:
    """A function that is compiled ahead of time is heard as a call."""
    trace = current_trace()
    while isinstance(trace, _Tap):
        jaxpr = traced.jaxpr
        trace.tell(core.primitives.closed_call_p, jaxpr.in_avals, {"call_jaxpr": jaxpr})
        trace = trace.parent_trace


@contextmanager
def tapped(listener: Listener) -> Iterator[None]:
    """Tells `listener` of this thread's operations. Rules that JAX runs later are not heard.

    In generators and asyncio tasks, blocks can end in any order. So one does not put back the trace
    that it found: it removes the taps that have ended, down to the first that has not.
    """
    call_before_lowering(_hear_of_lowering)
    block = _Block(listener)
    _ENTERED.set(_ENTERED.get() | {block})
    core.set_current_trace(_Tap(block)).__enter__()
    try:
        yield
    finally:
        block.listener = None
        _ENTERED.set(_ENTERED.get() - {block})
        trace = current_trace()
        while isinstance(trace, _Tap) and trace.block.listener is None:
            trace = trace.parent_trace
        core.set_current_trace(trace).__enter__()
