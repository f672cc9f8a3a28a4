"""Changing which values a loop, a `cond`, a `checkpoint` or a `shard_map` takes and gives.

A *port* is one operand or result of such an equation, with its variables inside the bodies. To pass
a value from a forward `scan` to its backward one, the first must `give` it, as a stacked result,
and the second `take` that port, which yields one step's slice again.
"""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import PartitionSpec

from .._compat import closed_jaxpr, open_jaxpr, scan_counts, scan_layout
from .equations import assembled, equation, variables_in, with_contents
from .inlining import constant
from .parameters import Eqn, replaced
from .primitives import primitive
from .wiring import bodies_of


class Port(NamedTuple):
    """One value that enters or leaves."""

    outer: Any
    inner: Sequence[Any]
    """Its variable in each body, or `None` in one that does not take it."""
    role: Any = None
    """In a loop: "constant", "carry" or "stacked". In a `shard_map`: its `PartitionSpec`."""


class Ports:
    """A `scan`, `cond`, `checkpoint` or `shard_map`, taken apart.

    Change its lists, then call `equation`.
    """

    def __init__(self, eqn: Eqn, bodies: Sequence[Any]) -> None:
        """`bodies` stand in for those of `eqn`, and take and give the same."""
        self.eqn, self.primitive, self.jaxprs = eqn, eqn.primitive, bodies
        jaxprs = list(map(open_jaxpr, bodies))
        self.eqns = [list(jaxpr.eqns) for jaxpr in jaxprs]
        is_cond, is_scan = eqn.primitive is lax.cond_p, eqn.primitive is lax.scan_p
        self.index, operands = eqn.invars[:is_cond], eqn.invars[is_cond:]
        ins, outs = (eqn.params.get(key, ()) for key in ("in_specs", "out_specs"))
        if is_scan:
            constants, carries = scan_counts(eqn.params)
            ins, outs = ["constant"] * constants + ["carry"] * carries, ["carry"] * carries

        def ports(outer: Sequence[Any], inner: Sequence[Any], roles: Sequence[Any]) -> list[Port]:
            rest = ["stacked" if is_scan else None] * (len(outer) - len(roles))
            return list(map(Port, outer, zip(*inner, strict=True), [*roles, *rest]))

        self.inputs = ports(operands, [jaxpr.invars for jaxpr in jaxprs], ins)
        self.outputs = ports(eqn.outvars, [jaxpr.outvars for jaxpr in jaxprs], outs)

    def bodies(self) -> list[core.Jaxpr]:
        """As they are now, with the inputs and the outputs in the order of the lists."""
        return [
            assembled([x.inner[i] for x in self.inputs], eqns, [x.inner[i] for x in self.outputs])
            for i, eqns in enumerate(self.eqns)
        ]

    def twin(self, results: Collection[Any]) -> "Ports":
        """A second `scan` or `cond`, with empty bodies, that only passes these `results` through.

        It has the same length or the same branch index. Carries are left out.
        """
        new = Ports(self.eqn.replace(effects=core.no_effects), self.jaxprs)
        new.jaxprs = [closed_jaxpr(assembled([], [], []))] * len(self.eqns)
        new.inputs, new.outputs, new.eqns = [], [], [[] for _ in self.eqns]
        for port in self.outputs:
            if port.outer in results and port.role != "carry":
                inner = [core.Var(x.aval) for x in port.inner]
                new.inputs.append(port._replace(inner=inner))
                new.outputs.append(Port(core.Var(port.outer.aval), inner, port.role))
        return new

    def at_hand(self) -> dict[Any, Port]:
        """The inputs that another equation can `take` with no `give`, by their inner variables."""
        if self.primitive is primitive("shard_map"):
            return {}
        ports = (x for x in self.inputs if x.role != "carry" and isinstance(x.outer, core.Var))
        return {var: port for port in ports for var in port.inner}

    def give(self, inner: Sequence[Any]) -> Port:
        """Adds an output, in a form that `take` of an equation like this one turns back."""
        aval = inner[0].aval
        if self.primitive is lax.scan_p:
            for port in self.outputs:
                if (
                    port.role == "stacked"
                    and port.inner[0] is inner[0]
                    and type(port.outer) is core.Var
                ):
                    return port
            stacked = core.unmapped_aval(self.eqn.params["length"], 0, aval)
            port = Port(core.Var(stacked), inner, "stacked")
        elif self.primitive is primitive("shard_map"):
            port = self._give_each_device_its_own(*inner)
        else:
            port = Port(core.Var(aval), inner)
        self.outputs.append(port)
        return port

    def give_from(self, own: int, var: Any) -> Port:
        """Adds an output that is `var` in the body `own`, and zeros in the other branches."""
        inner = [var if body == own else core.Var(var.aval) for body in range(len(self.eqns))]
        zeros = np.broadcast_to(np.zeros((), var.aval.dtype), var.aval.shape)
        for eqns, x in zip(self.eqns, inner, strict=True):
            eqns += [] if x is var else [constant(self.eqn, zeros, x)]
        return self.give(inner)

    def _give_each_device_its_own(self, x: Any) -> Port:
        mesh, aval, like = self.eqn.params["mesh"], x.aval, self.eqns[0][0]
        manual = self.eqn.params["newly_manual_axes"]
        varying = aval.mat.varying & manual if self.eqn.params["check_vma"] else manual
        names = tuple(name for name in mesh.axis_names if name in varying)
        row, spec = core.Var(core.unmapped_aval(1, 0, aval)), PartitionSpec(names or None)
        axes = tuple(range(1, aval.ndim + 1))
        params = {"shape": (1, *aval.shape), "broadcast_dimensions": axes, "sharding": None}
        self.eqns[0].append(equation(like, lax.broadcast_in_dim_p, x, row, **params))
        outside = self.eqn.outvars[0].aval
        explicit = tuple(name for name in names if name in mesh.explicit_axes)
        whole = outside.update(
            shape=(prod(mesh.shape[name] for name in names), *aval.shape),
            dtype=aval.dtype,
            weak_type=aval.weak_type,
            sharding=outside.sharding.update(
                spec=PartitionSpec(explicit or None, *aval.sharding.spec)
            ),
            manual_axis_type=aval.mat.update(varying=aval.mat.varying - manual),
        )
        return Port(core.Var(whole), [row], spec)

    def take(self, given: Port) -> tuple[list[Any], list[Eqn]]:
        """Adds an input. Gives its variable in each body, and the equations that define that."""
        for port in self.inputs if self.primitive is lax.scan_p else ():
            if port.outer is given.outer and port.role == given.role:
                return list(port.inner), []
        inner = [core.Var(given.inner[0].aval) for _ in self.eqns]
        self.inputs.append(given._replace(inner=inner))
        if self.primitive is not primitive("shard_map"):
            return inner, []
        x = core.Var(core.mapped_aval(1, 0, inner[0].aval))
        return [x], [equation(self.eqns[0][0], lax.squeeze_p, inner[0], x, dimensions=(0,))]

    def equation(self) -> Eqn:
        params, inputs, outputs = self.eqn.params, self.inputs, self.outputs
        if self.primitive is lax.scan_p:
            roles = "constant", "carry", "stacked"
            inputs = sorted(inputs, key=lambda port: roles.index(port.role))
            counts = [sum(port.role == role for port in inputs) for role in roles]
            params = params | scan_layout(counts[0], counts[1], counts[2], len(outputs) - counts[1])
        elif self.primitive is primitive("shard_map"):
            specs = (tuple(port.role for port in ports) for ports in (inputs, outputs))
            params = params | dict(zip(("in_specs", "out_specs"), specs, strict=True))
        elif isinstance(barriers := params.get("prevent_cse"), tuple):
            old = dict(zip(map(id, self.eqn.invars), barriers, strict=True))
            params = params | {
                "prevent_cse": tuple(old.get(id(x.outer), any(barriers)) for x in inputs)
            }
        for i, body in enumerate(bodies_of(self.eqn)):
            ins, outs = ([port.inner[i] for port in ports] for ports in (inputs, outputs))
            new = with_contents(self.jaxprs[i], ins, self.eqns[i], outs)
            params = replaced(params, body.path, new)
        invars = [*self.index, *(port.outer for port in inputs)]
        return self.eqn.replace(invars=invars, outvars=[p.outer for p in outputs], params=params)


class IterationPorts(Ports):
    """Of a `while_loop` or a `custom_linear_solve`, whose bodies each have their own constants.

    Only those may change.
    """

    def __init__(self, eqn: Eqn, bodies: Sequence[Any]) -> None:
        self.eqn, self.primitive, self.jaxprs = eqn, eqn.primitive, bodies
        self.eqns = [list(open_jaxpr(jaxpr).eqns) for jaxpr in bodies]
        inner = [
            dict(zip(body.takes, open_jaxpr(jaxpr).invars, strict=True))
            for body, jaxpr in zip(bodies_of(eqn), bodies, strict=True)
        ]
        counts = eqn.params.get("const_lengths") or [eqn.params[key] for key in _WHILE_COUNTS]
        self.inputs = [
            Port(x, [each.get(i) for each in inner], "constant" if i < sum(counts) else "carry")
            for i, x in enumerate(eqn.invars)
        ]

    def equation(self) -> Eqn:
        params, operands, counts = self.eqn.params, [], {}
        carries = [port for port in self.inputs if port.role == "carry"]
        for i, body in enumerate(bodies_of(self.eqn)):
            outputs = open_jaxpr(self.jaxprs[i]).outvars
            read = set(variables_in(x for eqn in self.eqns[i] for x in eqn.invars))
            read.update(variables_in(outputs))
            own = [x for x in self.inputs if x.role == "constant" and x.inner[i] in read]
            inputs = [port.inner[i] for port in (*own, *carries)]
            new = with_contents(self.jaxprs[i], inputs, self.eqns[i], outputs)
            params = replaced(params, body.path, new)
            operands += own
            counts[body.path[-1]] = len(own)
        if lengths := params.get("const_lengths"):
            lengths = type(lengths)(*(counts.get(i, 0) for i in range(len(lengths))))
            params = params | {"const_lengths": lengths}
        else:
            params = params | dict(zip(_WHILE_COUNTS, counts.values(), strict=True))
        return self.eqn.replace(invars=[x.outer for x in (*operands, *carries)], params=params)


_WHILE_COUNTS = "cond_nconsts", "body_nconsts"


def ports_of(eqn: Eqn, bodies: Sequence[Any]) -> Ports:
    iterates = eqn.primitive in (lax.while_p, lax.linear_solve_p)
    return (IterationPorts if iterates else Ports)(eqn, bodies)
