"""Writing `jnp.tile` as a broadcast and a reshape, so that its copies have a dim of their own."""

import jax
from jax import lax

from ..._arrays.sharding import explicit_sharding
from ..._jaxpr.graph import Op
from ..._jaxpr.inlining import traced_as
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.primitives import primitive
from ..analysis.precheck import is_large
from ..analysis.signatures import is_move, signature_of
from ..options import Setting
from ..targets.target import MINOR
from .driver import Changes, Site, rewrite


def _may_be_virtual(eqn: Eqn, setting: Setting) -> bool:
    return eqn.primitive is primitive("tile") and is_large(eqn.outvars[0], setting.least // MINOR)


@rewrite(_may_be_virtual)
def repetitions_as_broadcasts(op: Op, _: Site) -> Changes:
    (operand,), (result,) = op.operands, op.results
    sharding = explicit_sharding(result.var.aval)
    if is_move(op) or not signature_of(op) or (sharding and any(sharding.spec)):
        return {}

    def repeated(x: jax.Array) -> jax.Array:
        shape = [n for pair in zip(op.eqn.params["reps"], x.shape, strict=True) for n in pair]
        return lax.broadcast_in_dim(x, shape, range(1, len(shape), 2)).reshape(result.shape)

    return {op: traced_as(op.eqn, repeated, [operand.var])}
