"""Changing which values a `scan`, a `cond` or a `shard_map` takes and gives."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core
from jax.sharding import PartitionSpec

from .._compat import open_jaxpr, scan_counts, scan_layout
from .equations import equation, with_equations
from .parameters import Eqn, replaced
from .primitives import primitive
from .wiring import bodies_of


class Port(NamedTuple):
    """One value that enters or leaves."""

    outer: Any
    inner: Sequence[Any]
    """Its variable in each body."""
    role: Any = None
    """In a `scan`: "constant", "carry" or "stacked". In a `shard_map`: its `PartitionSpec`."""


class Ports:
    """An equation of one of those, taken apart. Change its lists, then call `equation`."""

    def __init__(self, eqn: Eqn, bodies: Sequence[Any]) -> None:
        """`bodies` stand in for those of `eqn`, and take and give the same."""
        self.eqn, self.primitive, self.held = eqn, eqn.primitive, bodies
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

    def give(self, inner: Sequence[Any]) -> Port:
        """Adds an output, in a form that `take` of an equation like this one turns back."""
        aval = inner[0].aval
        if self.primitive is lax.scan_p:
            stacked = core.unmapped_aval(self.eqn.params["length"], 0, aval)
            port = Port(core.Var(stacked), inner, "stacked")
        elif self.primitive is primitive("shard_map"):
            port = self._give_each_device_its_own(*inner)
        else:
            port = Port(core.Var(aval), inner)
        self.outputs.append(port)
        return port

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
        for i, body in enumerate(bodies_of(self.eqn)):
            ins, outs = ([port.inner[i] for port in ports] for ports in (inputs, outputs))
            new = with_equations(self.held[i], ins, self.eqns[i], outs)
            params = replaced(params, body.path, new)
        invars = [*self.index, *(port.outer for port in inputs)]
        return self.eqn.replace(invars=invars, outvars=[p.outer for p in outputs], params=params)
