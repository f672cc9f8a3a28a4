"""Rewriting a module as it is imported, so that any one bug can be switched on in it.

Each *site* is an expression that now asks `choose`. It keeps its value unless its bug is planted.
"""

import ast
import builtins
import copy
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

COLUMN, ADDED = "a vector comes as a column", "`[..., None]` added"
SQUEEZE, KEEPDIMS, NEW_AXIS = "`squeeze` dropped", "`keepdims` dropped", "`[..., None]` dropped"
KINDS = COLUMN, SQUEEZE, KEEPDIMS, NEW_AXIS, ADDED
ORACLES = "assert", "np.", "onp.", "scipy.", "osp.", "chex.", "pytest.", "len", "allclose"
"""Calls that check a result. A bug in their arguments is none in the program."""


class Site(NamedTuple):
    kind: str
    filename: str
    lineno: int
    column: int
    argument: int = 0
    """Which of the values of a `*starred` argument."""


planted: list[Site] = []
"""The site that is switched on, if there is one."""
reached: dict[Site, set[int]] = {}
"""The sites that have run with a value that their bug would change, and those values' lengths."""


def _shape(value):
    return value.shape if isinstance(value, jax.Array | np.ndarray) else ()


def _reaches(site, value):
    reached.setdefault(site, set()).update(n for n in _shape(value) if type(n) is int and n > 1)
    return site in planted


def _grown(place, value, argument=0):
    if _shape(value)[-1:] in ((), (0,), (1,)) or value.ndim > 2:
        return value
    column, added = (_reaches(Site(kind, *place, argument), value) for kind in (COLUMN, ADDED))
    if column and isinstance(value, jax.Array):  # as it would be cut from a table
        return jnp.stack([value, value], -1)[..., :1]
    return value[..., None] if column or (added and isinstance(value, jax.Array)) else value


def choose(kind, place, value):
    """What a caller passes in the place of `value`, or whether the operation on it is dropped."""
    if kind == "*":
        return [_grown(place, each, i) for i, each in enumerate(value)]
    if kind == COLUMN:
        return _grown(place, value)
    if kind == KEEPDIMS:
        return not _reaches(Site(kind, *place), None)
    shape = _shape(value)
    changes = shape[-1:] == (1,) and len(shape) > 1 if kind == SQUEEZE else bool(shape)
    return changes and _reaches(Site(kind, *place), value)


def _dropped(node):
    """The kind of bug that dropping `node` is, and the path to its operand."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        index = ast.unparse(node.slice).strip("()").replace("jnp.newaxis", "None")
        ends = {"0": SQUEEZE, "None": NEW_AXIS}
        start, _, end = index.rpartition(", ")
        return (ends.get(end), "value") if start in (":", "...", ":, :") else (None, "")
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        name, text = node.func.attr, ast.unparse(node)
        is_function = ast.unparse(node.func.value) in ("jnp", "np") and node.args
        if name in ("squeeze", "ravel", "flatten") or text.endswith(".reshape(-1)"):
            return SQUEEZE, "argument" if is_function else "receiver"
        if (name == "expand_dims" and text.endswith("-1)")) or text.endswith(".reshape(-1, 1)"):
            return NEW_AXIS, "argument" if is_function else "receiver"
    return None, ""


class _Sites(ast.NodeTransformer):
    """Operations are dropped anywhere. Axes are added only by callers, which the tests are."""

    def __init__(self, filename, is_caller):
        self.filename, self.is_caller = filename, is_caller

    def call(self, kind, node, *arguments):
        place = ast.Constant((self.filename, node.lineno, node.col_offset))
        call = ast.Call(
            ast.Name("_choose", ast.Load()), [ast.Constant(kind), place, *arguments], []
        )
        return ast.copy_location(call, node)

    def grown(self, node):
        if isinstance(node, ast.Starred) and self.is_caller:
            node.value = self.call("*", node, node.value)
        named = isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
        return self.call(COLUMN, node, node) if named and self.is_caller else node

    def dropped(self, node, kind, path):
        written, x = copy.copy(node), ast.Name("_x", ast.Load())
        if path == "value":
            operand, written.value = node.value, x
        elif path == "argument":
            operand, written.args = node.args[0], [x, *node.args[1:]]
        else:
            operand, written.func = node.func.value, ast.Attribute(x, node.func.attr, ast.Load())
        parameters = ast.arguments([], [ast.arg("_x")], None, [], [], None, [])
        either = ast.Lambda(parameters, ast.IfExp(self.call(kind, node, x), x, written))
        return ast.copy_location(ast.Call(either, [self.visit(operand)], []), node)

    def visit_Subscript(self, node):
        kind, path = _dropped(node)
        return self.dropped(node, kind, path) if kind else self.generic_visit(node)

    def visit_Call(self, node):
        kind, path = _dropped(node)
        if kind and not any(isinstance(argument, ast.Starred) for argument in node.args):
            return self.dropped(node, kind, path)
        name = ast.unparse(node.func).removeprefix("self.").removeprefix("jnp.")
        self.generic_visit(node)
        checks = name.startswith(ORACLES)
        node.args = node.args if checks else list(map(self.grown, node.args))
        for keyword in node.keywords:
            if keyword.arg == "keepdims" and ast.unparse(keyword.value) == "True":
                keyword.value = self.call(KEEPDIMS, keyword, keyword.value)
            elif keyword.arg and not checks:
                keyword.value = self.grown(keyword.value)
        return node

    def visit_BinOp(self, node):
        self.generic_visit(node)
        node.left, node.right = self.grown(node.left), self.grown(node.right)
        return node

    def visit_arg(self, node):
        return node  # an annotation


def instrument(folders):
    """Rewrites each module that is imported from one of `folders` from now on."""
    get_code = SourceFileLoader.get_code

    def with_sites(loader, name):
        path = Path(loader.path)
        if not any(map(path.is_relative_to, folders)):
            return get_code(loader, name)
        is_caller = path.match("test_*.py") or path.match("*_test.py")
        tree = _Sites(loader.path, is_caller).visit(ast.parse(path.read_bytes()))
        return compile(ast.fix_missing_locations(tree), loader.path, "exec", dont_inherit=True)

    builtins._choose, SourceFileLoader.get_code = choose, with_sites
