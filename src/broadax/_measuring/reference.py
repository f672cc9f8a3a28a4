"""The reference: a program with each narrower float in float32, and the same random draws."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from .._arrays.operands import is_narrow
from .._arrays.primitives import as_sum_to_shape, sum_p
from .._compat import LIBRARY_FUSES_WRONGLY, Primitive, open_jaxpr
from .._jaxpr.equations import conversion, equation, retyped, with_contents, with_variables
from .._jaxpr.inlining import constant_p
from .._jaxpr.locations import call_site
from .._jaxpr.parameters import Eqn, jaxprs_in, name_of, primitive_of, replaced
from .._jaxpr.primitives import EXPORTED, primitive, primitives
from .._jaxpr.wiring import WIRINGS
from .._precision.flow import COLLECTIVES, MATMULS
from .._precision.widening import FLOAT32, wide_parameters

_UNEXPORTED = """
    addupdate all_gather_invariant all_gather_reduced composite empty_ref free_ref freeze
    layout_constraint new_ref pvary reduced_vary_cast reshard vary_unreduced_cast
"""
_ANY_FLOAT = frozenset({constant_p, jax.make_jaxpr(lambda: lax.empty((), int))().eqns[0].primitive})
_ANY_FLOAT = _ANY_FLOAT.union(
    EXPORTED.values(), WIRINGS, COLLECTIVES, MATMULS, primitives(_UNEXPORTED)
) - primitives("bitcast_convert_type custom_partitioning")
"""The primitives that mean the same in any float dtype. A kernel or a callback may not."""


def _is_narrow(var: Any) -> bool:
    return hasattr(var.aval, "dtype") and is_narrow(var.aval.dtype)


def _draws(eqn: Eqn) -> bool:
    """Whether it is one of JAX's samplers. In another dtype, they would draw other numbers."""

    def is_jax_alone(eqn: Eqn) -> bool:
        inner = (e for _, jaxpr in jaxprs_in(eqn.params) for e in open_jaxpr(jaxpr).eqns)
        return all(call_site(e.source_info.traceback) is None and is_jax_alone(e) for e in inner)

    dtypes = (getattr(var.aval, "dtype", bool) for var in eqn.invars)
    keyed = any(jnp.issubdtype(dtype, jax.dtypes.prng_key) for dtype in dtypes)
    return eqn.primitive is primitive("jit") and keyed and is_jax_alone(eqn)


class Reference:
    """Rewrites a closed jaxpr. Its inputs keep their dtypes.

    Attributes:
        closed: The new program.
        opaque: The names of the operations that had to keep their narrow floats.
    """

    def __init__(self, closed: Any) -> None:
        self.opaque: set[str] = set()
        self._done: dict[Any, Any] = {}
        self.closed = _Writer(self, closed, None).jaxpr()

    def body(self, jaxpr: Any, owner: Eqn) -> Any:
        if jaxpr not in self._done:
            self._done[jaxpr] = _Writer(self, jaxpr, owner).jaxpr()
        return self._done[jaxpr]


class _Writer:
    """Writes one jaxpr. A value is converted where its other form is first needed."""

    def __init__(self, reference: Reference, jaxpr: Any, owner: Eqn | None) -> None:
        self.reference, self.original, self.owner = reference, jaxpr, owner
        self.eqns: list[Eqn] = []
        self.wide: dict[Any, Any] = {}
        self.narrow: set[Any] = set()
        """The old variables that the new program has too."""

    def jaxpr(self) -> Any:
        jaxpr = open_jaxpr(self.original)
        inputs = list(map(self.define, jaxpr.invars)) if self.owner else jaxpr.invars
        self.narrow.update(jaxpr.constvars, inputs)
        for eqn in jaxpr.eqns:
            self.write(eqn)
        like = jaxpr.eqns[-1] if jaxpr.eqns else self.owner
        outputs = [self.read(var, like) for var in jaxpr.outvars] if like else jaxpr.outvars
        return with_contents(self.original, [*jaxpr.constvars, *inputs], self.eqns, list(outputs))

    def define(self, var: Any) -> Any:
        if _is_narrow(var):
            self.wide[var] = retyped(var, FLOAT32)
        return self.wide.get(var, var)

    def read(self, var: Any, like: Eqn) -> Any:
        if not _is_narrow(var):
            return var
        if isinstance(var, core.Literal):
            return core.Literal(np.asarray(var.val, FLOAT32), retyped(var, FLOAT32).aval)
        if var not in self.wide:
            self.eqns.append(conversion(like, var, self.define(var)))
        return self.wide[var]

    def as_it_was(self, var: Any, like: Eqn) -> Any:
        if _is_narrow(var) and not isinstance(var, core.Literal) and var not in self.narrow:
            if hasattr(var.aval, "inner_aval"):
                raise TypeError(
                    f"measure cannot run `{name_of(like)}` in float32, and it takes a ref of "
                    f"{var.aval.dtype}. Give it an array."
                )
            self.narrow.add(var)
            self.eqns.append(conversion(like, self.wide[var], var))
        return var

    def write(self, eqn: Eqn) -> None:
        kind, narrow = primitive_of(eqn), any(map(_is_narrow, (*eqn.invars, *eqn.outvars)))
        known = kind in _ANY_FLOAT or isinstance(kind, Primitive)
        if not known or _draws(eqn):
            if narrow and not known and kind is not lax.bitcast_convert_type_p:
                self.reference.opaque.add(name_of(eqn))
            self.keep(eqn)
            return
        applied, params = eqn.primitive, wide_parameters(eqn) if narrow else eqn.params
        for path, jaxpr in jaxprs_in(eqn.params):
            params = replaced(params, path, self.reference.body(jaxpr, eqn))
        if narrow and kind in MATMULS:  # or a GPU and a TPU would round the operands again
            params["precision"] = (lax.Precision.HIGHEST,) * 2
        elif narrow and kind is lax.reduce_precision_p:
            limits = jnp.finfo(eqn.invars[0].aval.dtype)
            if params["exponent_bits"] >= limits.nexp and params["mantissa_bits"] >= limits.nmant:
                params = {"exponent_bits": 8, "mantissa_bits": 23}  # `checkpoint` adds these
        elif narrow and LIBRARY_FUSES_WRONGLY and (own := as_sum_to_shape(eqn)) is not None:
            applied, params = sum_p, own | {"dtype": self.define(eqn.outvars[0]).aval.dtype}
        invars = [self.read(var, eqn) for var in eqn.invars]
        new = with_variables(eqn, invars, list(map(self.define, eqn.outvars)), params)
        self.eqns.append(new.replace(primitive=applied))

    def keep(self, eqn: Eqn) -> None:
        """Its results are rounded explicitly, since XLA may skip the rounding between two casts."""
        for var in eqn.invars:
            self.as_it_was(var, eqn)
        self.eqns.append(eqn)
        self.narrow.update(eqn.outvars)
        for var in filter(_is_narrow, eqn.outvars):
            bits = {"exponent_bits": 8, "mantissa_bits": jnp.finfo(var.aval.dtype).nmant}
            wide = self.read(var, eqn)
            self.eqns.append(equation(eqn, lax.reduce_precision_p, wide, self.define(var), **bits))
