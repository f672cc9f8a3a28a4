"""Learning how arrays will be sharded on an automatic mesh, before XLA runs.

Those shardings follow from the whole program, of which a run sees only its own part. So the first
run that needs them has the program lowered once more, without tiles. In that *draft* the arrays of
each run are marked. Shardy, which XLA would ask too, then propagates the shardings through it, in
this process and for any platform. The draft is never compiled.

What is learnt only says how a `shard_map` splits its operands. If XLA has them split otherwise, it
moves them, and no value changes.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import jax
from jax.extend import core
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir

from ..._internals import lowered_again
from ..._jaxpr.graph import top_of
from .shardings import Part, Placement, Shardings, from_placements
from .whole import Whole

UNLEARNT = "is on an automatic mesh whose shardings could not be learnt; use explicit axes"
_NAME, _MARK, _SHARDING = "broadax_draft", "broadax.array", "sdy.sharding"
_PIPELINE = """builtin.module(
    func.func(stablehlo-legalize-composite-to-call, chlo-legalize-to-stablehlo),
    sdy-propagation-pipeline
)"""
"""Shardy sees through no operation such as `erf` or `top_k` until it is written out."""

Placements: TypeAlias = dict[str, Placement | None]
"""By their marks."""


class _Program:
    """What the runs of one program share while it is lowered."""

    def __init__(self) -> None:
        self.outlines = Counter[int]()

    @cached_property
    def placements(self) -> Placements | None:
        if not jax.config.values["jax_use_shardy_partitioner"]:
            cause, advice = "Shardy is switched off", "Set `jax_use_shardy_partitioner`, or use"
        else:
            try:
                return propagated(lowered_again(_NAME))
            except (RuntimeError, ir.MLIRError) as error:
                cause, advice = str(error).strip().splitlines()[0].rstrip("."), "Use"
        warnings.warn(
            f"`fast` cannot learn the shardings on this automatic mesh, and leaves its arrays "
            f"whole: {cause}. {advice} explicit axes, as `jax.make_mesh` does by default.",
            stacklevel=1,
        )
        return None


_PROGRAMS: WeakKeyDictionary[Any, _Program] = WeakKeyDictionary()
"""By their modules."""


def is_draft(context: mlir.LoweringRuleContext) -> bool:
    name = context.module_context.module.operation.attributes["sym_name"]
    return bool(ir.StringAttr(name).value == _NAME)


class Drafted:
    """A run, in the program or in its draft. Both give its arrays the same marks."""

    def __init__(self, context: mlir.LoweringRuleContext, flat: core.Jaxpr) -> None:
        self._context, self._flat = context, flat
        self._program = _PROGRAMS.setdefault(context.module_context.module, _Program())
        made = (var for eqn in flat.eqns for var in eqn.outvars)
        arrays: list[Any] = [x for x in (*flat.invars, *made) if getattr(x.aval, "shape", ())]
        # The draft is traced anew in places, so a run is known by its outline and its turn.
        outline = hash((*(eqn.primitive for eqn in flat.eqns), *(x.aval.shape for x in arrays)))
        self._program.outlines[outline] += 1
        turn = self._program.outlines[outline]
        self._marks = {var: f"{outline} {turn} {i}" for i, var in enumerate(arrays)}

    def lower(self, context: mlir.LoweringRuleContext, *operands: Any) -> Sequence[Any]:
        """As stock JAX does, but with the marks."""
        scope = top_of(self._flat)
        whole = Whole(context, dict(zip(scope.inputs, operands, strict=True)))
        whole.lower(scope.ops)
        for x, array in whole.known.items():
            if x.var in self._marks:
                _mark(array, self._marks[x.var])
        return whole.arrays(scope.outputs)

    @cached_property
    def shardings(self) -> Shardings | None:
        if (found := self._program.placements) is None:
            return None
        own = {var: found.get(mark) for var, mark in self._marks.items()}
        if any(x and x.has_factors for x in own.values()):
            _hold_ends(self._context.module_context.module, found)
        return from_placements(self._context, own)


def _ends(module: ir.Module) -> Iterator[tuple[Any, str, list[dict[str, Any]], list[Any]]]:
    """Its `main`, with the attributes and types of the arguments, and then of the results."""
    main: Any = ir.SymbolTable(module.operation)["main"]
    for key, types in ("arg_attrs", main.type.inputs), ("res_attrs", main.type.results):
        given = main.attributes[key] if key in main.attributes else [()] * len(types)
        yield main, key, [{x.name: x.attr for x in each} for each in given], list(types)


def _hold_ends(module: ir.Module, found: Placements) -> None:
    """Gives the program's arguments and results the shardings of the draft, if they have none.

    Tiles may need a finer mesh than the user's. XLA would split these over it too, and JAX fail.
    """
    any_mesh = next(x.mesh for x in found.values() if x)
    for main, key, attributes, types in _ends(module):
        for i, (own, kind) in enumerate(zip(attributes, types, strict=True)):
            if isinstance(kind, ir.RankedTensorType):
                placement = found[f"{key} {i}"] or Placement(any_mesh, ((),) * kind.rank)
                own.setdefault(_SHARDING, placement.attribute())
        main.attributes[key] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, attributes)))


def _mark(array: Any, mark: str) -> None:
    """Marks the operation that makes it, or else a copy. A further reader can sway Shardy."""
    op = array.owner
    is_plain = not isinstance(op, ir.Block) and op.operation.name.startswith("stablehlo.")
    if not is_plain or len(op.results) > 1 or _MARK in op.attributes:
        op = stablehlo.ConvertOp(array.type, array)
        stablehlo.CustomCallOp([], op.results, _MARK, has_side_effect=ir.BoolAttr.get(True))
    op.attributes[_MARK] = ir.StringAttr.get(mark)


def propagated(module: ir.Module) -> Placements:
    """Of the marked arrays, arguments and results. Of a function's calls, the first counts."""
    found: Placements = {}
    with module.context:
        stablehlo.register_stablehlo_passes()
        passmanager.PassManager.parse(_PIPELINE).run(module.operation)
        placement = partial(_placement, symbols=ir.SymbolTable(module.operation))
        for own in (op.attributes for op in _within(module.operation) if _MARK in op.attributes):
            given = _SHARDING in own and sdy.TensorShardingPerValueAttr(own[_SHARDING]).shardings
            found.setdefault(
                ir.StringAttr(own[_MARK]).value, placement(given[0]) if given else None
            )
        for _, key, attributes, _ in _ends(module):
            for i, own in enumerate(attributes):
                found[f"{key} {i}"] = placement(own[_SHARDING]) if _SHARDING in own else None
    return found


def _within(op: Any) -> Iterator[Any]:
    for each in (x for region in op.regions for block in region for x in block):
        yield each
        yield from _within(each)


def _placement(attribute: Any, symbols: ir.SymbolTable) -> Placement:
    sharding = sdy.TensorShardingAttr(attribute)
    mesh = symbols[ir.FlatSymbolRefAttr(sharding.mesh_or_ref).value].attributes["mesh"]
    sizes = {x.name: x.size for x in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)}

    def part(reference: Any) -> Part:
        if reference.sub_axis_info is None:
            return Part(reference.name, 1, sizes[reference.name])
        factor = sdy.SubAxisInfoAttr(reference.sub_axis_info)
        return Part(reference.name, factor.pre_size, factor.pre_size * factor.size)

    axes = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    parts = (tuple(part(sdy.AxisRefAttr(x)) for x in axis.axes) for axis in axes)
    return Placement(tuple(sizes.items()), tuple(parts))
