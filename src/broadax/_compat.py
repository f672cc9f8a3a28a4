"""Everything that differs between the supported JAX versions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import hijax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import ad, mlir
from jaxlib.version import __version_info__ as _JAXLIB

_BEFORE_0_12 = jax.__version_info__ < (0, 12)

if jax.__version_info__ < (0, 11):  # where it defines `xla_metadata_call`, which we have rules for
    import jax.experimental.scheduling_groups

MAX_KEPT_RUN = 16384 if _JAXLIB < (0, 11, 1) else math.inf
"""Beyond this innermost kept run, the CPU kernel library is 20 to 100 times slower in jaxlib 0.10.2
and 0.11.0. From 0.11.1 on it has no such limit."""


def axes_to_reduce(shape: Sequence[Any], axes: Sequence[int]) -> tuple[int, ...]:
    """`axes`, and in jaxlib 0.10 the size-1 axes too.

    XLA drops a kept size-1 axis with a reshape. Between a fused producer and the reduce, that makes
    the CPU library of jaxlib 0.10 up to 65 times slower, and crashes it at rank 7.
    """
    return tuple(i for i, n in enumerate(shape) if i in axes or (n == 1 and _JAXLIB < (0, 11)))


LIBRARY_FUSES_WRONGLY = _JAXLIB < (0, 12)
"""Whether the CPU kernel library can give a wrong sum when it also computes the operand.

The race, up to 0.11.2: the library sums in tiles of 128 KiB, each into a partial sum of its own.
Where a tile is one element thick along the operand's leading axes, and the operand is a broadcast
along them, it loses those axes, and threads write to the same partial sum. So a sum is at risk if
the operand is constant along a summed axis and all axes before it, and the axes after it hold more
than half a tile: 16,384 float32 elements. XLA moves a reduce through reshapes first, so the shape
that we are given does not rule that out.

Matmuls can be wrong when a sum is fused in: up to 0.11.2 one of a broadcast, and in 0.10.2 also
`(3, 3) @ (40000, 3).T` and some of the form `x @ (a @ b)`. No rule is known for which, so every
matmul counts as at risk.

None of this happens to an operand that lies in memory in full. So the library gets only one that
passes `library_may_read`, the result of one of our loops, or the result of `written_out`.
"""


SCATTERS_PADDING = _JAXLIB < (0, 12)
"""Whether a scatter can add the padding of updates that the devices do not divide."""


LIBRARY_STREAMS = _JAXLIB >= (0, 12)
"""Whether the CPU kernel library is sure to hold only a few rows of a matmul that it then sums."""


LIBRARY_DROPS_NANS = _JAXLIB < (0, 12)
"""Whether the CPU kernel library's `max` and `min` pass over a NaN."""


def library_may_read(context: mlir.LoweringRuleContext, operand: Any) -> bool:
    """Whether the CPU library is sure to sum `operand` right, given what produces it."""
    if not LIBRARY_FUSES_WRONGLY:
        return True
    while not isinstance(operand.owner, ir.Block):
        name, sources = operand.owner.name, operand.owner.operands
        if name != "stablehlo.convert":  # XLA turns the sum of one repeated value into a product
            return name == "stablehlo.broadcast_in_dim" and not sources[0].type.shape
        operand = sources[0]
    # An argument of the whole program is in memory. An exported program, and the one that a
    # `custom_partitioning` rule makes for each device, become parts of another.
    module, function = context.module_context, operand.owner.owner
    return (
        isinstance(module.axis_context, mlir.ShardingContext)
        and not module.lowering_parameters.for_export
        and function.operation.name == "func.func"
        and ir.StringAttr(function.attributes["sym_name"]).value == "main"
    )


def lowered_as_it_is(
    context: mlir.LoweringRuleContext, jaxpr: core.Jaxpr, operands: Sequence[Any]
) -> Sequence[Any]:
    """Lowers a jaxpr that has no effects or constants. `mlir.lower_fun` would trace it again."""
    module = context.module_context
    results, _ = mlir.jaxpr_subcomp(
        module.replace(platforms=context.platforms) if context.platforms else module,
        jaxpr,
        context.name_stack,
        mlir.TokenSet(),
        (),
        *operands,
        dim_var_values=context.dim_var_values,
        const_lowering=context.const_lowering,
        outer_traceback=None,
    )
    return results


def written_out(x: jax.Array) -> jax.Array:
    """`x`, in memory in full before the CPU library sees it.

    The library fuses no `where`. The barrier keeps XLA from removing that, or from moving a
    broadcast past it. Alone it is not enough: jaxlib 0.10 drops barriers before it fuses.
    """
    x, always = lax.optimization_barrier((x, True))
    return jnp.where(always, x, jnp.zeros_like(x))


def unfused(arrays: Any) -> Any:
    """Makes XLA:CPU store a tree of arrays. jaxlib 0.10 fuses past a barrier, but no branch."""
    arrays, always = lax.optimization_barrier((arrays, True))
    if _JAXLIB >= (0, 11):
        return arrays
    return lax.cond(always, lambda: arrays, lambda: jax.tree.map(jnp.zeros_like, arrays))


HIGH_LEVEL_PRIMITIVE: type = vars(hijax).get("HiPrim") or vars(hijax)["VJPHiPrimitive"]
"""The base class of high-level primitives."""


def derives_from_its_jvp(high: type) -> bool:
    """Whether a high-level primitive has no reverse rule but those that follow from its `jvp`."""
    names = "vjp_from_jvp", "vjp_from_lin", "linearize_from_jvp"  # which jax 0.10 lacks
    derived = [rule for name in names for rule in vars(hijax).get(name, ())]
    return all(
        getattr(high, name, None) in (getattr(HIGH_LEVEL_PRIMITIVE, name, None), *derived)
        for name in ("vjp_fwd", "lin")
    )


def primitive_name(primitive: core.Primitive) -> str:
    """In jax 0.10, the names of the primitives behind `lax.pcast` end in "_p"."""
    return primitive.name.removesuffix("_p")


def open_jaxpr(value: Any) -> core.Jaxpr:
    """The equations of a jaxpr, closed or not. From JAX 0.11 on the two are one class."""
    return value if isinstance(value, core.Jaxpr) else value.jaxpr


def closed_jaxpr(jaxpr: core.Jaxpr) -> Any:
    """Of a jaxpr that has no constants."""
    return jaxpr if hasattr(jaxpr, "consts") else core.ClosedJaxpr(jaxpr, ())


def with_jaxpr(value: Any, jaxpr: core.Jaxpr) -> Any:
    """`jaxpr`, closed like `value`."""
    return jaxpr if isinstance(value, core.Jaxpr) else value.replace(jaxpr=jaxpr)


def constants_of(jaxpr: core.Jaxpr) -> dict[str, Any]:
    """What `jaxpr.replace` needs to keep the values of constants, which from 0.11 on it holds."""
    return {"consts": jaxpr.consts} if hasattr(jaxpr, "consts") else {}


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many are carries."""
    if "ft_in" not in params:  # jax 0.10
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def scan_layout(constants: int, carries: int, inputs: int, outputs: int) -> dict[str, Any]:
    """The parameters that give a `scan` so many of each. From 0.11 on, only JAX can build them."""

    def scan(fixed: Any, first: Any, xs: Any) -> Any:
        def step(carry: Any, x: Any) -> Any:
            total = sum((*fixed, *carry, *x), jnp.float32(0))
            return [total + i for i in range(carries)], [total - i for i in range(outputs)]

        return lax.scan(step, first, xs, length=2)

    scalar, vector = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((), (2,)))
    eqns = jax.make_jaxpr(scan)([scalar] * constants, [scalar] * carries, [vector] * inputs).eqns
    (params,) = (eqn.params for eqn in eqns if eqn.primitive is lax.scan_p)
    return {key: params[key] for key in params.keys() - {"jaxpr", "length", "reverse", "unroll"}}


def transposed(jaxpr: core.Jaxpr, operands: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """The cotangents of the `operands` that are undefined primals, in which `jaxpr` is linear."""
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    if backward_pass := vars(ad).get("backward_pass"):  # from 0.11 on; it spares one trace
        results = backward_pass(jaxpr, True, (), operands, cotangents)
        return [ad.instantiate_zeros(results[i]) for i in linear]

    def fn(*these: Any) -> Any:
        given = dict(enumerate(operands)) | dict(zip(linear, these, strict=True))
        return jax.core.eval_jaxpr(jaxpr, (), *given.values())

    examples = (operands[i].aval for i in linear)
    return list(jax.linear_transpose(fn, *examples)(list(cotangents)))


def as_dce_rule(rule: Callable[[list[bool], Any], Any]) -> Callable[..., Any]:
    """From jax 0.12 on, such a rule is also told which refs are live, before its equation."""
    return lambda used, *rest: rule(used, rest[-1])


class Primitive(core.Primitive):
    """A primitive that `expansion` can write in `lax` operations.

    JAX 0.12 asks for that before lowering wherever a type is unreduced. Earlier ones do not.
    """

    def __init__(self, name: str, expansion: Callable[..., jax.Array]) -> None:
        super().__init__(name)
        self.expansion = expansion

    def is_high(self, *avals: Any, **params: Any) -> bool:
        sharding = params.get("sharding")
        unreduced = sharding is not None and sharding.spec.unreduced
        return any(aval.is_high for aval in avals) or bool(unreduced and not _BEFORE_0_12)

    def to_lojax(self, *args: Any, **params: Any) -> jax.Array:
        return self.expansion(*args, **params)
