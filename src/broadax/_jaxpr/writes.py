"""What a traced function writes into its arguments, so that the caller's get the same."""

import operator
from typing import Any, NamedTuple

import jax

from .skeletons import is_array, is_object, objects_in, split
from .statics import plain_key


def _containers(tree: Any) -> list[Any]:
    """The dicts and lists in `tree`, outside its NNX objects."""
    found = []

    def note(node: Any) -> bool:
        if isinstance(node, dict | list):
            found.append(node)
        return is_object(node)

    jax.tree.leaves(tree, note)
    return found


def _same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


class Writes(NamedTuple):
    objects: list[Any]
    """The NNX objects, if any has changed. Leaving the trace is what updates the caller's."""
    contents: dict[int, Any]
    """By the container's number: a dict's new entries, or a list's new items."""

    def apply(self, arguments: Any) -> None:
        containers = _containers(arguments) if self.contents else []
        for number, new in self.contents.items():
            target = containers[number]
            if sum(other is target for other in containers) > 1:  # the function saw two
                raise ValueError(
                    f"broadax cannot keep a write into a {type(target).__name__} that appears "
                    "twice among the arguments. Pass it once."
                )
            if isinstance(new, dict):
                target.update(new)
            else:
                target[:] = new


class Snapshot:
    """The arguments of a function, before it runs."""

    def __init__(self, arguments: Any) -> None:
        self._arguments = arguments
        self._objects = objects_in(arguments)
        self._state = split(self._objects)
        self._containers = [(node, node.copy()) for node in _containers(arguments)]
        self._leaves = dict(jax.tree.leaves_with_path(arguments, is_object))

    def writes(self, result: Any) -> Writes:
        """What has changed since. A container that is returned is a result, and no write."""
        (before, structure), (after, now) = self._state, split(self._objects)
        returned = set(map(id, _containers(result)))
        contents: dict[int, Any] = {}
        for number, (node, old) in enumerate(self._containers):
            if id(node) in returned:
                continue
            if isinstance(node, list):
                if not _same(old, node):
                    contents[number] = list(node)
            elif new := {k: v for k, v in node.items() if k not in old or old[k] is not v}:
                contents[number] = new
        return Writes([] if structure == now and _same(before, after) else self._objects, contents)

    def lost(self, kept: Any) -> list[str]:
        """The paths of the leaves that have changed, and that are not in the pytree `kept`."""
        safe = set(map(id, jax.tree.leaves(kept, is_object)))
        return [
            ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])
            for path, leaf in jax.tree.leaves_with_path(self._arguments, is_object)
            if id(leaf) not in safe
            and leaf is not (old := self._leaves.get(path))
            and (is_array(leaf) or plain_key(leaf) != plain_key(old))
        ]
