"""The table of control flow: how each primitive passes values into its jaxprs, and out again."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from jax import lax

from .._compat import open_jaxpr, scan_counts
from .._integers.arguments import Size
from .._internals import HIGH_LEVEL
from .parameters import Eqn, Path, jaxprs_in, name_of, primitive_of
from .primitives import piece_p, primitive, primitives, run_p


class Body(NamedTuple):
    """One jaxpr of an equation."""

    path: Path
    jaxpr: Any
    """Closed or not, as the parameter has it."""
    takes: Sequence[int] = ()
    """For each of its first inputs, the number of the operand that it gets."""
    gives: Sequence[int] = ()
    """For each of its first outputs, the number of the result that it becomes."""


class Wiring(NamedTuple):
    bodies: Sequence[Body] = ()
    retypes: bool = False
    """Whether the dtypes of operands and results may change, along with those of the bodies."""
    carried: range = range(0)
    """The operands that start a loop's carries. The first results are where those end."""
    steps: Size | None = 1
    """How many times a body runs, or `None` if that is decided while it runs."""


def _call(eqn: Eqn, *, retypes: bool = False, skipped: int = 0) -> Wiring:
    takes, gives = range(skipped, len(eqn.invars)), range(len(eqn.outvars))
    return Wiring([Body(*found, takes, gives) for found in jaxprs_in(eqn.params)], retypes)


def _scan(eqn: Eqn) -> Wiring:
    constants, carries = scan_counts(eqn.params)
    carried = range(constants, constants + carries)
    return _call(eqn, retypes=True)._replace(carried=carried, steps=eqn.params["length"])


def _while(eqn: Eqn) -> Wiring:
    params = eqn.params
    middle, first = accumulate((params["cond_nconsts"], params["body_nconsts"]))
    carried = range(first, len(eqn.invars))
    condition = Body(("cond_jaxpr",), params["cond_jaxpr"], [*range(middle), *carried])
    body = Body(
        ("body_jaxpr",), params["body_jaxpr"], range(middle, len(eqn.invars)), range(len(carried))
    )
    return Wiring([condition, body], True, carried, None)


def _linear_solve(eqn: Eqn) -> Wiring:
    """Four functions, each with its own constants. Only the third is run on the right-hand side."""
    ends = [0, *accumulate(eqn.params["const_lengths"])]
    bodies = []
    for path, jaxpr in jaxprs_in(eqn.params):
        number: Any = path[-1]
        takes = [*range(ends[number], ends[number + 1]), *range(ends[-1], len(eqn.invars))]
        bodies.append(Body(path, jaxpr, takes, range(len(eqn.outvars) if number == 2 else 0)))
    return Wiring(bodies)


def unwired(eqn: Eqn) -> Wiring:
    """For an equation whose jaxprs can be read, but not matched with its operands and results."""
    return Wiring([Body(*found) for found in jaxprs_in(eqn.params)])


def _high_level_call(eqn: Eqn) -> Wiring:
    """With more operands than its body has inputs, we cannot tell which goes where."""
    wiring = _call(eqn)
    lines_up = all(len(open_jaxpr(b.jaxpr).invars) == len(eqn.invars) for b in wiring.bodies)
    return wiring if lines_up else unwired(eqn)


def _rows(wiring: Callable[[Eqn], Wiring], names: str) -> dict[Any, Callable[[Eqn], Wiring]]:
    return dict.fromkeys(primitives(names), wiring)


WIRINGS: dict[Any, Callable[[Eqn], Wiring]] = {
    lax.scan_p: _scan,
    lax.while_p: _while,
    lax.cond_p: partial(_call, retypes=True, skipped=1),
    lax.linear_solve_p: _linear_solve,
    primitive("run_state"): unwired,
    primitive("Scan3"): lambda eqn: _call(eqn)._replace(steps=eqn.params[HIGH_LEVEL].length),
    **_rows(partial(_call, retypes=True), "jit remat2 shard_map call closed_call eval_jaxpr"),
    run_p: partial(_call, retypes=True),
    piece_p: _call,
    # These have rules, or a placement, that were written for the dtypes as they are.
    **_rows(_call, "custom_jvp_call custom_vjp_call custom_vmap_call linear_call remat_opt"),
    **_rows(_call, "compute_on xla_metadata_call custom_partitioning"),
    **_rows(_high_level_call, "RematTraced CustomJVPTraced CustomVJPTraced VmapOf"),
    # These hold only a function that combines two scalars.
    **_rows(lambda eqn: Wiring(), "reduce reduce_window select_and_scatter scatter scatter-add"),
    **_rows(lambda eqn: Wiring(), "scatter-sub scatter-mul scatter-min scatter-max"),
}


def wiring_of(eqn: Eqn) -> Wiring | None:
    rule = WIRINGS.get(primitive_of(eqn))
    return rule(eqn) if rule else None


def bodies_of(eqn: Eqn) -> Sequence[Body]:
    return (wiring_of(eqn) or Wiring()).bodies


def is_kernel(eqn: Eqn) -> bool:
    """A kernel is compiled by its own backend, which does not know our primitives.

    Pallas is slow to import, so this goes by name. A false match only makes us keep out.
    """
    return name_of(eqn) in ("pallas_call", "core_map", "mpmd_map")
