"""The jaxpr walker that `precise` and `audit` share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax.extend import core

from .._compat import open_jaxpr, with_jaxpr

_OPAQUE = {"pallas_call"}
"""A kernel is compiled by its own backend, which does not know our primitives."""


def map_inner(eqn: core.JaxprEqn, visit: Callable[[core.Jaxpr], core.Jaxpr]) -> core.JaxprEqn:
    """`eqn` with `visit` applied to each jaxpr in its parameters; itself if none changes."""

    def mapped(value: Any) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            old = open_jaxpr(value)
            new = visit(old)
            return value if new is old else with_jaxpr(value, new)
        if isinstance(value, tuple | list):
            items = [mapped(item) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return getattr(value, "_make", type(value))(items)
        return value

    if eqn.primitive.name in _OPAQUE:
        return eqn
    changed = {key: new for key, old in eqn.params.items() if (new := mapped(old)) is not old}
    return eqn.replace(params=eqn.params | changed) if changed else eqn


def inner_jaxprs(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    found = []

    def note(jaxpr: core.Jaxpr) -> core.Jaxpr:
        found.append(jaxpr)
        return jaxpr

    map_inner(eqn, note)
    return found


def forwarded_inputs(jaxpr: core.Jaxpr) -> list[int | None]:
    """For each output, the number of the input that it simply is, if any."""
    numbers: dict[int, int | None] = {id(var): i for i, var in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("jit", "remat2"):
            (inner,) = inner_jaxprs(eqn)
            for var, i in zip(eqn.outvars, forwarded_inputs(inner), strict=True):
                numbers[id(var)] = None if i is None else numbers.get(id(eqn.invars[i]))
    return [numbers.get(id(var)) for var in jaxpr.outvars]


class Context(NamedTuple):
    """The transformations that an equation came from, read off its and its callers' name stacks."""

    transposes: int = 0
    """Transposes, less the recomputations by `checkpoint`, which belong to the forward pass."""
    vmaps: int = 0

    @property
    def backward(self) -> bool:
        return self.transposes > 0

    def enter(self, eqn: core.JaxprEqn) -> "Context":
        transposes, vmaps = self
        for entry in eqn.source_info.name_stack.stack:
            if type(entry).__name__ == "Transform":
                transposes += entry.name == "transpose"
                vmaps += entry.name == "vmap"
            else:
                transposes -= entry.name == "rematted_computation"
        return Context(transposes, vmaps)
