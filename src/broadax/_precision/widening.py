"""Rewriting a program so that the chosen nodes run in float32."""

import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax import lax

from .._arrays.operands import is_narrow
from .._arrays.primitives import as_sum_to_shape, sum_p
from .._arrays.rounding import round_p
from .._arrays.scatter import in_float32, scatter_sum_p
from .._jaxpr.equations import conversion, equation, retyped, with_contents, with_variables
from .._jaxpr.graph import Node, Op, Program, Scope, Value
from .._jaxpr.parameters import Eqn, replaced
from .choice import Choice
from .flow import MATMULS, narrow

FLOAT32 = np.dtype(np.float32)

_REWRITTEN: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
"""Each jaxpr's rewrites. JAX compiles a function once only if it sees the same jaxpr again."""


def widened(program: Program, choice: Choice) -> Any:
    """The closed jaxpr of `program`, rewritten. A ref among its inputs may have become float32."""
    new: dict[Scope, Any] = {}
    for scope in program.scopes:
        ops, ends = scope.ops, (*scope.constants, *scope.inputs)
        nodes = (
            *(value.maker for value in ends),
            *(node for op in ops for node in (op, *op.entries, *(v.maker for v in op.results))),
            *scope.exits,
        )
        values = (*ends, *(value for op in ops for value in op.results))
        key = (
            tuple(i for i, node in enumerate(nodes) if node in choice.nodes),
            tuple(i for i, value in enumerate(values) if value in choice.unrounded),
            tuple(
                (i, j, new[body])
                for i, op in enumerate(ops)
                for j, body in enumerate(op.bodies)
                if body in new
            ),
        )
        if any(key):
            known = _REWRITTEN.setdefault(scope.body.jaxpr, {}) if scope.owner else {}
            if key not in known:
                known[key] = _Writer(scope, choice, new).jaxpr()
            new[scope] = known[key]
    return new.get(program.top, program.top.body.jaxpr)


class _Writer:
    """Writes the equations of one scope. A value is converted where it is first needed."""

    def __init__(self, scope: Scope, choice: Choice, bodies: dict[Scope, Any]) -> None:
        self.scope, self.choice, self.bodies = scope, choice, bodies
        self.eqns: list[Eqn] = []
        self.wide: dict[Value, Any] = {}
        """The float32 variable that a value was made in."""
        self.rounded: set[Value] = set()
        self.converted: dict[Value, Any] = {}

    def jaxpr(self) -> Any:
        scope = self.scope
        invars = [self.define(value) for value in (*scope.constants, *scope.inputs)]
        for op in scope.ops:
            self.write(op)
        last = scope.ops[-1] if scope.ops else scope.owner
        assert last is not None
        outvars = [
            self.read(*pair, last.eqn) for pair in zip(scope.outputs, scope.exits, strict=True)
        ]
        return with_contents(scope.body.jaxpr, invars, self.eqns, outvars)

    def define(self, value: Value) -> Any:
        if narrow(value) and (value.maker in self.choice.nodes or value in self.choice.unrounded):
            self.wide[value] = retyped(value.var, FLOAT32)
        return self.wide.get(value, value.var)

    def read(self, value: Value, reader: Node, like: Eqn) -> Any:
        if not (narrow(value) and reader in self.choice.nodes):
            return self.as_it_was(value, like)
        if value in self.choice.unrounded:
            return self.wide[value]
        if value not in self.converted:
            source, target = self.as_it_was(value, like), retyped(value.var, FLOAT32)
            self.eqns.append(conversion(like, source, target))
            self.converted[value] = target
        return self.converted[value]

    def as_it_was(self, value: Value, like: Eqn) -> Any:
        if value in self.wide and value not in self.rounded:
            source, target = self.wide[value], value.var
            self.rounded.add(value)
            if target.aval.weak_type:
                self.eqns.append(conversion(like, source, target))
            else:
                self.eqns.append(equation(like, round_p, source, target, dtype=value.dtype))
        return value.var

    def write(self, op: Op) -> None:
        eqn, params = op.eqn, op.eqn.params
        if op in self.choice.nodes:
            if self.write_without_copies(op):
                return
            params = wide_parameters(eqn)
        for body in op.bodies:
            if body in self.bodies:
                params = replaced(params, body.body.path, self.bodies[body])
        invars = [self.read(*pair, eqn) for pair in zip(op.operands, op.entries, strict=True)]
        self.eqns.append(with_variables(eqn, invars, list(map(self.define, op.results)), params))

    def write_without_copies(self, op: Op) -> bool:
        """Some operations can add in float32 with their operands as they are."""
        eqn, unrounded = op.eqn, self.choice.unrounded
        wide_result = not unrounded.isdisjoint(op.results)
        primitive = eqn.primitive
        if op.primitive in MATMULS:
            params, wide_result = eqn.params | {"preferred_element_type": FLOAT32}, True
        elif (params := as_sum_to_shape(eqn)) is not None:
            primitive = sum_p
            params |= {"dtype": FLOAT32 if wide_result else op.results[0].dtype}
        elif (
            op.primitive is lax.scatter_add_p
            and not wide_result
            and unrounded.isdisjoint(op.operands)
        ):
            primitive = scatter_sum_p
            params = {key: value for key, value in eqn.params.items() if key != "update_jaxpr"}
        else:
            return False
        invars = [
            self.wide[x] if x in unrounded and primitive is sum_p else self.as_it_was(x, eqn)
            for x in op.operands
        ]
        outvars = list(map(self.define, op.results)) if wide_result else eqn.outvars
        self.eqns.append(
            eqn.replace(primitive=primitive, invars=invars, outvars=outvars, params=params)
        )
        return True


def wide_parameters(eqn: Eqn) -> dict[str, Any]:
    """The parameters of `eqn`, for float32 in place of each narrower float."""

    def wide(value: Any) -> Any:
        if isinstance(value, jax.core.ShapedArray) and is_narrow(value.dtype):
            return value.update(dtype=FLOAT32)
        return FLOAT32 if isinstance(value, np.dtype) and is_narrow(value) else value

    params = {key: wide(value) for key, value in eqn.params.items()}
    if eqn.primitive is lax.convert_element_type_p and is_narrow(eqn.params["new_dtype"]):
        params["weak_type"] = False
    return in_float32(params) if eqn.primitive is lax.scatter_add_p else params
