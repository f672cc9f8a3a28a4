"""The jaxprs in an equation's parameters: finding them, and putting others in their place.

Newer JAX versions also have *high-level* primitives, as for `checkpoint` under `jax_remat3`. Such
an equation holds an object among its parameters, and the jaxprs are in that object's own.
"""

import copy
import gc
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeAlias

import jax
from jax.extend import core

from .._compat import primitive_name
from .._internals import HIGH_LEVEL, with_other_jaxpr

Eqn: TypeAlias = Any
"""A jaxpr equation. JAX's own annotations hide the shapes and dtypes of its variables."""
Path: TypeAlias = tuple[str | int, ...]
"""The keys that lead from an equation's parameters to a jaxpr."""

JAXPRS = core.Jaxpr, core.ClosedJaxpr


def primitive_of(eqn: Eqn) -> Any:
    """What tables of rules know it by: its primitive, or the class of a high-level one."""
    high = eqn.params.get(HIGH_LEVEL)
    return eqn.primitive if high is None else type(high)


def name_of(eqn: Eqn) -> str:
    """For messages."""
    primitive = primitive_of(eqn)
    return primitive.__name__ if isinstance(primitive, type) else primitive_name(primitive)


def jaxprs_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each jaxpr, closed or not, in the parameters `value`."""
    if isinstance(value, JAXPRS):
        yield path, value
    elif isinstance(value, jax.stages.Traced):
        yield path, value.jaxpr
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from jaxprs_in(item, (*path, key))
    elif isinstance(value, tuple | list):
        for i, item in enumerate(value):
            yield from jaxprs_in(item, (*path, i))
    elif path[-1] in (HIGH_LEVEL, "prim") and hasattr(value, "params"):
        yield from jaxprs_in(value.params, path)


def replaced(value: Any, path: Path, jaxpr: Any) -> Any:
    """A copy of the parameters `value`, with `jaxpr` at `path`."""
    if isinstance(value, JAXPRS):
        return jaxpr
    if isinstance(value, jax.stages.Traced):
        return with_other_jaxpr(value, jaxpr)
    key: Any = path[0]
    if isinstance(value, dict):
        return value | {key: replaced(value[key], path[1:], jaxpr)}
    if isinstance(value, tuple | list):
        items = [*value[:key], replaced(value[key], path[1:], jaxpr), *value[key + 1 :]]
        return getattr(value, "_make", type(value))(items)
    high = copy.copy(value)
    high.params = replaced(value.params, path, jaxpr)
    vars(high).update(high.params)
    return high


def hidden_in(value: Any, kinds: Any, depth: int = 5) -> list[Any]:
    """The instances of `kinds` that `value` holds by any means, up to `depth` objects down."""
    ends = type, ModuleType, FunctionType, CodeType, FrameType, jax.Array
    found: list[Any] = []
    level = [value]
    for _ in range(depth):
        level = list({id(x): x for x in gc.get_referents(*level)}.values())
        found += [x for x in level if issubclass(type(x), kinds)]
        level = [x for x in level if not issubclass(type(x), (kinds, *ends))]
    return found
