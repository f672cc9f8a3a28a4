"""A program as one graph, in which each value knows who makes it and who reads it.

Control flow is part of the graph: a `Link` stands wherever a value enters or leaves an inner jaxpr.
A function that is called twice appears twice, since its values differ. `Program` makes the one walk
over the jaxprs; all else is a loop over its operations, or a `flood` along its edges.
"""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeAlias, TypeVar

import numpy as np
from jax import lax
from jax.extend import core

from .._compat import open_jaxpr
from .._integers.arguments import Shape
from .._internals import HIGH_LEVEL
from . import locations
from .contexts import Context
from .parameters import JAXPRS, Eqn, hidden_in, name_of, primitive_of
from .primitives import primitive
from .wiring import Body, Wiring, is_kernel, unwired, wiring_of

Item = TypeVar("Item")


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A variable or a literal, at one place where its jaxpr is called."""

    var: Any
    depth: int
    """How deeply its jaxpr is nested: 0 at the top, 1 in the body of a `scan` there."""
    maker: Node | None = None
    readers: list[Node] = field(default_factory=list)
    """With an entry for each use: `x * x` is listed twice."""

    @property
    def shape(self) -> Shape:
        return getattr(self.var.aval, "shape", ())

    @property
    def dtype(self) -> Any:
        """That of an array, or of what a ref holds; otherwise `None`."""
        return getattr(self.var.aval, "dtype", None)

    @property
    def size(self) -> int:
        """It is 0 if the shape is symbolic."""
        return size if type(size := prod(self.shape)) is int else 0

    @property
    def nbytes(self) -> int:
        return self.size * getattr(self.dtype, "itemsize", 0)

    @property
    def footprint(self) -> int:
        """The bytes that it takes while it is computed, which is in 32 bits or more."""
        return self.size * max(getattr(self.dtype, "itemsize", 0), 4)

    @property
    def op(self) -> Op:
        """Its maker, which has to be an operation."""
        assert isinstance(self.maker, Op)
        return self.maker

    @property
    def made_by(self) -> Any:
        """The primitive of the operation that makes it, if one does."""
        return self.maker and self.maker.primitive

    @property
    def made_from(self) -> list[Value]:
        """The operands of the operation that makes it, if one does."""
        return self.maker.operands if isinstance(self.maker, Op) else []

    @property
    def reader_ops(self) -> list[Op]:
        """Its readers, without the links."""
        return [node for node in self.readers if isinstance(node, Op)]

    @property
    def is_literal(self) -> bool:
        return isinstance(self.var, core.Literal)

    @property
    def is_ref(self) -> bool:
        return hasattr(self.var.aval, "inner_aval")

    @property
    def unwrapped_index(self) -> Value | None:
        """`i`, if this is `where(i < 0, ..., i)`, as indexing writes it for a negative index."""
        if self.made_by is not lax.select_n_p or self.made_from[0].made_by is not lax.lt_p:
            return None
        tested, bound = self.made_from[0].made_from
        return tested if tested is self.made_from[1] and bound.is_number(0) else None

    def is_number(self, number: Any) -> bool:
        """Outside `set_mesh`, JAX moves each number to the mesh of the array that it meets."""
        if self.made_by is primitive("reshard"):
            return self.op.operands[0].is_number(number)
        return self.is_literal and bool(np.all(self.var.val == number))

    def sources(self) -> set[Value]:
        """Where it comes from, seen through control flow: for a `cond`, each branch's output."""
        found = flood([self], lambda v: v.maker.operands if isinstance(v.maker, Link) else ())
        return {value for value in found if not isinstance(value.maker, Link)}

    def aliases(self) -> set[Value]:
        """This value, and all that control flow passes it on as."""
        return flood(
            [self], lambda v: (r for n in v.readers if isinstance(n, Link) for r in n.results)
        )


@dataclass(eq=False, slots=True, repr=False)
class Link:
    """One way into or out of the bodies of `op`: each result is one of the operands.

    A carry's link reads its first value and its next, and gives the body's input and the loop's
    result. An output that leads nowhere known, such as the program's, has a link without results.
    """

    op: Op | None
    carries: bool = False
    operands: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    primitive = None

    @property
    def retypes(self) -> bool:
        return bool(self.op and self.op.wiring.retypes and self.results)

    @property
    def stacks(self) -> bool:
        """Whether one side is a stack of the other, as the inputs and outputs of a `scan` are."""
        return len({len(value.shape) for value in (*self.operands, *self.results)}) > 1


@dataclass(eq=False, repr=False)
class Op:
    """One equation, at one place where its jaxpr is called."""

    eqn: Eqn
    primitive: Any
    """As `primitive_of` gives it."""
    number: int
    """Its place in the program: after its owner, and before what its own bodies hold."""
    owner: Op | None
    """The operation whose body it is in, such as a `scan` or a `jit`."""
    context: Context
    wiring: Wiring
    operands: list[Value]
    results: list[Value]
    backward: bool = False
    """Whether it belongs to a backward pass."""
    entries: list[Node] = field(default_factory=list)
    """For each operand, the link that takes it into a body, or else this operation."""
    bodies: list[Scope] = field(default_factory=list)

    @property
    def name(self) -> str:
        return name_of(self.eqn)

    @property
    def depth(self) -> int:
        return self.owner.depth + 1 if self.owner else 0

    @functools.cached_property
    def call_site(self) -> locations.Frame | None:
        own = locations.call_site(self.eqn.source_info.traceback)
        return own or (self.owner.call_site if self.owner else None)

    @functools.cached_property
    def user_frame(self) -> locations.Frame | None:
        own = locations.user_frame(self.eqn.source_info.traceback)
        return own or (self.owner.user_frame if self.owner else None)

    @functools.cached_property
    def loops(self) -> frozenset[Op]:
        """The loops that it is inside."""
        if self.owner is None:
            return frozenset()
        return self.owner.loops | ({self.owner} if self.owner.wiring.steps != 1 else set())

    def frames(self) -> list[locations.Frame]:
        """The calls that lead to it, innermost first, as far as the program knows them."""
        own = list(locations.outside_jax(self.eqn.source_info.traceback))
        return own + self.owner.frames() if self.owner else own

    def place(self) -> tuple[str, int]:
        """The user's file and line. Failing that, where broadax was called from."""
        frame = self.user_frame
        return locations.file_and_line(frame) if frame else locations.place_of(self.eqn)


Node: TypeAlias = Op | Link


@dataclass(eq=False, repr=False)
class Scope:
    """One jaxpr, at one place where it is called."""

    body: Body
    owner: Op | None
    constants: list[Value]
    inputs: list[Value]
    ops: list[Op] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    exits: list[Link] = field(default_factory=list)
    """For each output, the link that takes it."""


def flood(starts: Iterable[Item], onward: Callable[[Item], Iterable[Item]]) -> set[Item]:
    """`starts`, and all that `onward` leads to from there."""
    reached = set(starts)
    waiting = list(reached)
    while waiting:
        new = set(onward(waiting.pop())) - reached
        reached |= new
        waiting += new
    return reached


def _read_by(node: Link, value: Value) -> Link:
    node.operands.append(value)
    value.readers.append(node)
    return node


def _made_by(node: Link, value: Value) -> None:
    node.results.append(value)
    value.maker = node


class Program:
    """The graph of a closed jaxpr. It `warns` of each primitive in it that it cannot follow.

    Attributes:
        ops: Every operation, in program order.
        scopes: Every scope, each after those inside it.
    """

    def __init__(self, closed: Any, warns: bool | Callable[[Eqn], bool] = True) -> None:
        self._warns = warns
        self.ops: list[Op] = []
        self.scopes: list[Scope] = []
        self._forward: defaultdict[Any, list[Op]] = defaultdict(list)
        self._plain: set[Any] = set()
        self.top = self._scope(Body((), closed), None)
        self._walk(self.top, {})

    def _scope(self, body: Body, owner: Op | None) -> Scope:
        jaxpr = open_jaxpr(body.jaxpr)
        depth = owner.depth + 1 if owner else 0
        constants, inputs = (
            [Value(v, depth) for v in vs] for vs in (jaxpr.constvars, jaxpr.invars)
        )
        return Scope(body, owner, constants, inputs)

    def _walk(self, scope: Scope, exits: dict[int, Link]) -> None:
        jaxpr, owner = open_jaxpr(scope.body.jaxpr), scope.owner
        depth = owner.depth + 1 if owner else 0
        values = {value.var: value for value in (*scope.constants, *scope.inputs)}

        def value_of(var: Any) -> Value:
            return Value(var, depth) if isinstance(var, core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            operands = list(map(value_of, eqn.invars))
            results = [Value(var, depth) for var in eqn.outvars]
            context = (owner.context if owner else Context()).enter(eqn)
            number = len(self.ops)
            op = Op(eqn, primitive_of(eqn), number, owner, context, Wiring(), operands, results)
            op.backward = self._is_backward(op)
            self.ops.append(op)
            scope.ops.append(op)
            values.update(zip(eqn.outvars, results, strict=True))
            self._connect(op)
        scope.outputs = list(map(value_of, jaxpr.outvars))
        scope.exits = [
            _read_by(exits.get(i) or Link(owner), value) for i, value in enumerate(scope.outputs)
        ]
        self.scopes.append(scope)

    def _is_backward(self, op: Op) -> bool:
        """The forward pass that `checkpoint` repeats inside a backward pass counts as forward.

        JAX marks it with a named scope, but a user's scope can have that name too. So a recomputed
        operation is told by its twin: an earlier forward operation from the same line.
        """
        transposes, jvps, _, remats = op.context
        # The cotangents of a value that is returned twice are added before any scope is entered.
        if transposes > remats or (op.primitive is primitive("add_any") and not jvps):
            return True
        alike = self._forward[op.primitive, *(value.shape for value in op.operands)]
        if not transposes:
            alike.append(op)
            return False
        return not any(twin.call_site == op.call_site for twin in alike)

    def _connect(self, op: Op) -> None:
        op.wiring = wiring_of(op.eqn) or self._unknown(op)
        op.bodies = [self._scope(body, op) for body in op.wiring.bodies]
        carries = [Link(op, carries=True) for _ in op.wiring.carried]
        entries = defaultdict(lambda: Link(op), zip(op.wiring.carried, carries, strict=True))
        exits = defaultdict(lambda: Link(op), enumerate(carries))
        for scope in op.bodies:
            for i, value in zip(scope.body.takes, scope.inputs, strict=bool(scope.body.takes)):
                _made_by(entries[i], value)
        for i, value in enumerate(op.operands):
            if i in entries:
                _read_by(entries[i], value)
            else:
                value.readers.append(op)
            op.entries.append(entries.get(i, op))
        for scope in op.bodies:
            self._walk(scope, {i: exits[result] for i, result in enumerate(scope.body.gives)})
        for i, value in enumerate(op.results):
            if i in exits:
                _made_by(exits[i], value)
            else:
                value.maker = op

    def _unknown(self, op: Op) -> Wiring:
        """The wiring of a primitive that is not in the table. Most hold no jaxpr at all."""
        params = op.eqn.params
        kind = op.primitive, *map(type, params.values())
        if kind in self._plain or not hidden_in(params, JAXPRS):
            self._plain.add(kind)
            return Wiring()
        wiring = Wiring() if is_kernel(op.eqn) or HIGH_LEVEL in params else unwired(op.eqn)
        if not (self._warns(op.eqn) if callable(self._warns) else self._warns):
            return wiring
        problem = "follow values into or out of" if wiring.bodies else "read the program inside"
        warnings.warn_explicit(
            f"broadax cannot {problem} `{op.name}`, so it may miss sums and broadcasts there",
            UserWarning,
            *op.place(),
            module=__name__,
            registry=_WARNED,
        )
        return wiring


_WARNED: dict[Any, Any] = {}


def top_of(maybe_closed: Any) -> Scope:
    """The top scope alone, in which control flow is an operation like any other.

    It is built for speed, and says nothing of transformations or backward passes.
    """
    jaxpr, context, wiring = open_jaxpr(maybe_closed), Context(), Wiring()
    values = {var: Value(var, 0) for var in (*jaxpr.constvars, *jaxpr.invars)}

    def read(variables: Iterable[Any]) -> list[Value]:
        return [Value(x, 0) if type(x) is core.Literal else values[x] for x in variables]

    scope = Scope(Body((), maybe_closed), None, read(jaxpr.constvars), read(jaxpr.invars))
    for number, eqn in enumerate(jaxpr.eqns):
        op = Op(eqn, primitive_of(eqn), number, None, context, wiring, read(eqn.invars), [])
        scope.ops.append(op)
        for value in op.operands:
            value.readers.append(op)
        for var in eqn.outvars:
            values[var] = value = Value(var, 0, op)
            op.results.append(value)
    scope.outputs = read(jaxpr.outvars)
    scope.exits = [_read_by(Link(None), value) for value in scope.outputs]
    return scope
