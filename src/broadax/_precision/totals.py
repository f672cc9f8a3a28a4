"""Finding the accumulations that are many additions to one running total."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from math import prod
from typing import Any

from jax import lax

from .._integers.arguments import Size
from .._jaxpr.graph import Link, Node, Op, Program, Value, flood
from .._jaxpr.primitives import primitive, primitives
from .flow import ADDITIONS, narrow, only_moves
from .site import Site

MIN_CHAIN = 6
"""The fewest terms in a long chain. The activations of a transformer are used up to five times."""


def _addends(node: Node) -> list[Value]:
    """The operands that `node` adds up: both of `a + b`; a scatter's table and its updates."""
    if node.primitive is lax.scatter_add_p:
        return node.operands[::2]
    return node.operands if node.primitive in ADDITIONS else []


def _adds_to(node: Node, value: Value) -> bool:
    totals = _addends(node)[: 1 if node.primitive in (lax.sub_p, lax.scatter_add_p) else 2]
    return value in totals and value.shape == node.results[0].shape


def _of_gradients(additions: Iterable[Op], gradients: set[Value]) -> bool:
    return any(op.backward or not gradients.isdisjoint(op.operands) for op in additions)


def _count(additions: Iterable[Op], outside: frozenset[Op]) -> Size | None:
    """How often `additions` run in all, not counting the steps of the loops `outside`."""
    steps: list[list[Any]] = [
        [loop.wiring.steps for loop in op.loops - outside] for op in additions
    ]
    return None if any(None in row for row in steps) else sum(map(prod, steps))


def _carry(link: Link, loop: Op, gradients: set[Value]) -> Site | None:
    """The site of a carry that is only added to. It may pass through calls, branches and loops."""

    def continues(node: Node, value: Value) -> bool:
        return only_moves(node) or node.primitive is lax.select_n_p or _adds_to(node, value)

    def onward(value: Value) -> Iterable[Value]:
        nodes = (node for node in value.readers if node is not link and continues(node, value))
        return (result for node in nodes for result in node.results)

    *inputs, total = link.results
    partials = flood(inputs, onward)
    if not all(continues(node, value) for value in partials for node in value.readers):
        return None
    nodes = {node for value in partials for node in value.readers}
    additions = [node for node in nodes if isinstance(node, Op) and _addends(node)]
    for node in nodes - {link}:
        others = [x for x in node.operands if narrow(x) and x not in partials]
        if len(others) != bool(_addends(node)):  # `total + total`, or a total that is reset
            return None
    terms = _count(additions, loop.loops)
    if link not in nodes or terms in (0, 1):
        return None
    backward = _of_gradients(additions, gradients)
    inside = loop.primitive is lax.scan_p and loop.backward
    what = "the gradient of a constant in a scan" if inside else "a loop's running total"
    return Site("carry", what, loop, terms, backward, link.operands[0], total, nodes, partials)


def _update(read: Op, refs: Collection[Value]) -> list[Op]:
    """The three operations of `ref[...] += x`, if `read` is the first."""
    match read.results[0].readers if read.primitive is primitive("get") else []:
        case [Op() as add] if _adds_to(add, read.results[0]):
            match add.results[0].readers:
                case [Op() as write] if (
                    write.primitive is primitive("swap") and write.operands[0] in refs
                ):
                    return [read, add, write]
    return []


def _ref(ref: Value, gradients: set[Value]) -> Site | None:
    """The site of a ref that is only added to, and read afterwards."""
    refs = ref.aliases()
    nodes = {node for value in refs for node in value.readers}
    ops = sorted((node for node in nodes if isinstance(node, Op)), key=lambda op: op.number)
    if not all(node.retypes for node in nodes if isinstance(node, Link)) or not all(
        op.primitive in primitives("get swap addupdate freeze") for op in ops
    ):
        return None
    updates = [update for op in ops if (update := _update(op, refs))]
    additions = [op for op in ops if op.primitive is primitive("addupdate")] + [
        add for _, add, _ in updates
    ]
    updating = {op for update in updates for op in update}
    maker = ref.maker if isinstance(ref.maker, Op) else None
    outside = maker.loops if maker else frozenset()
    for op in set(ops) - updating:
        reads = any(value.readers for value in op.results)
        if reads and any(op.number < a.number or (op.loops & a.loops) - outside for a in additions):
            return None
    scattered = any(index.shape for op in additions for index in op.operands[2:])
    terms = None if scattered else _count(additions, outside)
    if terms in (0, 1):
        return None
    first = min(additions, key=lambda op: op.number)
    partials = refs | {value for read, add, _ in updates for value in (*read.results, *add.results)}
    nodes |= updating | ({maker} if maker else set())
    backward = _of_gradients(additions, gradients)
    what = "a ref's running total"
    return Site("carry", what, first, terms, backward, first.operands[1], ref, nodes, partials)


def carries(program: Program, gradients: set[Value]) -> Iterator[Site]:
    outer = (*program.top.constants, *program.top.inputs)
    refs = [value for value in outer if value.is_ref]
    refs += [op.results[0] for op in program.ops if op.primitive is primitive("new_ref")]
    found = [_ref(ref, gradients) for ref in refs if narrow(ref)]
    for op in program.ops:
        links = (op.entries[i] for i in op.wiring.carried if narrow(op.operands[i]))
        found += [_carry(link, op, gradients) for link in links if isinstance(link, Link)]
    return filter(None, found)


def _path_to_next_addition(value: Value) -> list[Node]:
    """The nodes that take `value` to an addition, that one last; none if anything else reads it."""
    path: list[Node] = []
    while len(value.readers) == 1:
        (node,) = value.readers
        path.append(node)
        if node.primitive in ADDITIONS and _adds_to(node, value):
            return path
        if not (only_moves(node) and len(node.operands) == len(node.results) == 1):
            break
        (value,) = node.results
    return []


def chains(program: Program, gradients: set[Value]) -> Iterator[Site]:
    # For an addition that is still to come, the nodes of the chain that leads to it.
    pending: defaultdict[Node, list[Node]] = defaultdict(list)
    for op in program.ops:
        if op.primitive not in ADDITIONS or not narrow(op.results[0]):
            continue
        nodes, (total,) = pending.pop(op, []), op.results
        nodes.append(op)
        path = _path_to_next_addition(total)
        if path and isinstance(path[-1], Op) and path[-1].loops == op.loops:
            nodes += path[:-1]
            nodes += pending[path[-1]]
            pending[path[-1]] = nodes
            continue
        additions = [node for node in nodes if isinstance(node, Op) and node.primitive in ADDITIONS]
        if (terms := len(additions) + 1) >= MIN_CHAIN:
            partials = {value for node in nodes if node is not op for value in node.results}
            backward = _of_gradients(additions, gradients)
            what = "a long chain of additions"
            yield Site("reuse", what, op, terms, backward, op.operands[1], total, nodes, partials)
