"""Every use of something that JAX keeps private, and both changes that broadax makes to JAX.

JAX offers no public way to do these. Each has a test in `tests/test_internals.py`, which fails when
a release changes what it relies on. Nothing private is needed to import broadax: if a hook has
moved, only what needs it fails.
"""

import copy
import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any

import jax
from jax.experimental import checkify
from jax.extend import core, source_info_util
from jax.interpreters import mlir


def _moved(feature: str, error: Exception) -> RuntimeError:
    return RuntimeError(
        f"broadax cannot {feature} with jax {jax.__version__}, in which a private hook has moved "
        f"({error!r}). Upgrade broadax, or install an earlier JAX."
    )


@contextmanager
def _in_order_to(feature: str) -> Iterator[None]:
    """Around the lookup of something private. It must not go around the user's code."""
    try:
        yield
    except (AttributeError, KeyError) as error:
        raise _moved(feature, error) from error


# Equations and jaxprs

HIGH_LEVEL = "_prim"
"""JAX's upgrade flags turn `checkpoint` and custom derivatives into *high-level* primitives. These
all share one equation type, which holds the real primitive in the parameter of this name."""

REPEATED_PASS = "rematted_computation"
"""The scope of the forward pass that `checkpoint` repeats inside a backward pass."""


@functools.cache
def _transform_type() -> type:
    with _in_order_to("tell a backward pass from a forward one"):
        return type(source_info_util.new_name_stack().transform("").stack[0])


def entries_of(name_stack: Any) -> Iterator[tuple[str, bool]]:
    """Each name in the stack, and whether it is a transform's, such as "jvp", or a scope's."""
    transform = _transform_type()
    return ((entry.name, type(entry) is transform) for entry in name_stack.stack)


def is_vmaps_broadcast(eqn: Any) -> bool:
    """Whether `vmap` has made or rewritten a `broadcast_in_dim`. It counts axes in NumPy."""
    return any(type(axis) is not int for axis in eqn.params["broadcast_dimensions"])


def with_other_jaxpr(traced: jax.stages.Traced, jaxpr: Any) -> jax.stages.Traced:
    new: Any = copy.copy(traced)
    with _in_order_to("change a traced function"):
        new._params = new._params | {"jaxpr": jaxpr}
    new._lojax = None  # a cache
    return new


def is_from_debug_nans(error: Exception) -> bool:
    """Or from `debug_infs`. The second kind leaves a `jit` equation in jax 0.10."""
    return isinstance(error, FloatingPointError) or type(error).__name__ == _INTERNAL_ERROR


_INTERNAL_ERROR = "InternalFloatingPointError"


PMAP_FILE = inspect.getfile(inspect.unwrap(jax.pmap))
"""A `pmap` leaves a `jit` equation, which only its traceback tells from others."""


# Traces


def current_trace() -> Any:
    with core.take_current_trace() as trace:
        return trace


def trace_of(tracer: Any) -> Any:
    with _in_order_to("tell which trace an array belongs to"):
        return tracer._trace


def has_checkpoint_policy(trace: Any) -> bool:
    """Whether it is the trace that applies a policy, when the flag `jax_remat3` is on."""
    return getattr(trace, "policy", None) is not None


class HiddenTrace(jax.core.Trace):
    """A trace that is sent every primitive, while all else takes its parent for the current one."""

    def __init__(self, parent: Any) -> None:
        _hide_from_the_top_level_test()
        self.parent_trace, self.requires_low = parent, parent.requires_low

    @property
    def _weakref(self) -> Any:  # type: ignore[override]
        """JAX identifies a trace by this, for two readers.

        Flax and Haiku refuse to change state under another trace than the one that made it, so they
        must see the parent. `jit` must not, or it would take its shortcut past all traces.
        """
        if sys._getframe(1).f_code is not core.get_opaque_trace_state.__code__:
            return _ANY_HIDDEN_TRACE
        return _visible(self)._weakref

    def is_valid(self) -> bool:
        return True


_ANY_HIDDEN_TRACE = weakref.ref(HiddenTrace)


def _visible(trace: Any) -> Any:
    while isinstance(trace, HiddenTrace):
        trace = trace.parent_trace
    return trace


SHORTCUTS = frozenset({"_run_python_pjit", "device_put"})
"""The functions of JAX that ask `trace_state_clean` only in order to skip the traces. Their long
way, through a primitive, ends in the same code."""
_JAX = jax.__path__[0] + os.sep


@functools.cache
def _hide_from_the_top_level_test() -> None:
    """Wraps the method behind JAX's `trace_state_clean`, so that it looks through hidden traces.

    Under any trace JAX would otherwise act as it does inside `jit`: `pmap` would leave out the
    other processes, and `set_mesh` would raise.
    """
    with _in_order_to("watch code as it runs"):
        state = type(core.get_opaque_trace_state.__globals__["trace_ctx"])
        is_top_level = state.is_top_level

    @functools.wraps(is_top_level)
    def wrapper(self: Any) -> bool:
        if not isinstance(self.trace, HiddenTrace):
            return is_top_level(self)
        caller = sys._getframe(1)
        asker = (caller.f_back or caller).f_code  # which has called `trace_state_clean`
        if asker.co_name in SHORTCUTS and asker.co_filename.startswith(_JAX):
            return False
        with core.set_current_trace(_visible(self.trace)):
            return is_top_level(self)

    state.is_top_level = wrapper


@functools.cache
def call_before_lowering(function: Callable[[jax.stages.Traced], None]) -> None:
    """Wraps `Traced.lower`. What is compiled ahead of time is sent to no trace."""
    lower = jax.stages.Traced.lower

    @functools.wraps(lower)
    def wrapper(traced: Any, *args: Any, **kwargs: Any) -> Any:
        function(traced)
        return lower(traced, *args, **kwargs)

    jax.stages.Traced.lower = wrapper  # type: ignore[assignment, method-assign]


# checkify


def checkify_as(
    primitive: core.Primitive,
    expansion: Callable[..., Any],
    run: Callable[..., Any] = lambda checked, *operands, **params: checked(*operands),
) -> None:
    """Has `checkify` check `expansion(*operands, **params)` in the place of `primitive`.

    It passes silently over a primitive that is not in its table. `run` is given the function with
    the checks, and then the operands and parameters.
    """

    def rule(*arguments: Any, **params: Any) -> Any:
        # Before the operands come a context, from jax 0.11 on, the error so far, and what to check.
        count = 2 + [isinstance(x, checkify.Error) for x in arguments].index(True)
        *context, error, wanted = arguments[:count]

        def checked(*operands: Any) -> tuple[checkify.Error, Sequence[Any]]:
            closed = jax.make_jaxpr(functools.partial(expansion, **params))(*operands)
            return checkify_jaxpr(*context, closed, wanted, error, *operands)

        new_error, results = run(checked, *arguments[count:], **params)
        return new_error, results if primitive.multiple_results else results[0]

    try:
        private = checkify.checkify.__globals__
        checkify_jaxpr = private["checkify_jaxpr"]
        private["error_checks"][primitive] = rule
    except (AttributeError, KeyError) as error:
        _refuse_checkify(primitive, error)


def _refuse_checkify(primitive: Any, error: Exception) -> None:
    """Without a rule, its checks would be left out unseen."""
    bind, file = primitive.bind, inspect.getfile(inspect.unwrap(checkify.checkify))

    def refusing(*operands: Any, **params: Any) -> Any:
        if any(frame.f_code.co_filename == file for frame, _ in walk_stack(sys._getframe())):
            raise _moved("run under `checkify`", error) from error
        return bind(*operands, **params)

    primitive.bind = refusing


# Lowering


def lowered_again(name: str) -> Any:
    """The program that is being lowered now, as a new module of this `name`.

    A lowering rule is given only its own equation. The rest is among the arguments of a caller.
    """
    with _in_order_to("see the whole program"):
        lower, stack = mlir.lower_jaxpr_to_module, walk_stack(sys._getframe())
        frames = {frame.f_code: frame for frame, _ in reversed(list(stack))}
        own = dict(frames[inspect.unwrap(lower).__code__].f_locals)
        # JAX deletes this one on the way. What is donated has no bearing on shardings.
        own |= {"module_name": name, "donated_args": [False] * len(own["in_avals"])}
        arguments = {key: own[key] for key in inspect.signature(lower).parameters}
    return lower(**arguments).module
