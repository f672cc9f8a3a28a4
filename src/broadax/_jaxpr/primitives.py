"""The primitive objects that tables of rules are keyed by.

A name is no key, since another library may give its primitive the same one.
"""

import functools
from collections.abc import Iterator
from typing import Any

from jax import lax
from jax.experimental import compute_on, custom_partitioning, xla_metadata  # noqa: F401
from jax.extend import core
from jax.interpreters import ad, partial_eval

from .._compat import HIGH_LEVEL_PRIMITIVE, primitive_name

EXPORTED = {
    primitive_name(value): value
    for module in (lax, lax.linalg, core.primitives, custom_partitioning)
    for value in vars(module).values()
    if isinstance(value, core.Primitive)
}

_UNEXPORTED = """
    addupdate all_gather_invariant all_gather_reduced composite compute_on custom_vmap_call
    debug_callback debug_print empty_ref eval_jaxpr free_ref freeze inspect_sharding io_callback
    layout_constraint linear_call new_ref psum_invariant pvary ragged_dot_general reduce_scatter
    reduced_vary_cast remat_opt reshard run_state shard_map unreduced_psum unreduced_reduce_scatter
    vary_unreduced_cast xla_metadata_call
""".split()  # noqa: SIM905
"""Found in JAX's public tables of rules, where JAX's entry comes before any other library's."""


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield from (subclass, *_subclasses(subclass))


_BY_NAME: dict[str, Any] = {
    **{
        primitive_name(primitive): primitive
        for primitive in reversed([*ad.primitive_jvps, *partial_eval.dce_rules])
        if primitive_name(primitive) in _UNEXPORTED
    },
    **{x.__name__: x for x in _subclasses(HIGH_LEVEL_PRIMITIVE) if x.__module__.startswith("jax.")},
    **EXPORTED,
}

ABSENT: set[str] = set()
"""The names that were asked for, and that this version of JAX does not have."""


def primitive(name: str) -> Any:
    """The primitive, or the class of a high-level one. A dummy if this JAX version has none."""
    if name not in _BY_NAME:
        ABSENT.add(name)
        _BY_NAME[name] = core.Primitive(name)
    return _BY_NAME[name]


@functools.cache
def primitives(names: str) -> frozenset[Any]:
    """Those with these `names`, which have spaces between them."""
    return frozenset(map(primitive, names.split()))


CUSTOM_CALLS = primitives("custom_jvp_call custom_vjp_call")
"""These stay whole until they are lowered, since a derivative may still need their rules."""

run_p = core.Primitive("broadax_fast")
"""Calls `jaxpr`, which has no effects, with the `options` of `fast`. `_tiling` has its rules."""
run_p.multiple_results = True

piece_p = core.Primitive("broadax_piece")
"""Calls `jaxpr`, a loop that a tile may run on its slice. It exists only while lowering."""
piece_p.multiple_results = True
