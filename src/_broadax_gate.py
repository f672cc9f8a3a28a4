"""What `python -m broadax` and the pytest plugin share: their settings, and their JSON.

It lies outside the package, because both need it before JAX may be imported.
"""

import argparse
import ast
import dataclasses
import difflib
import json
import linecache
import os
import re
import tomllib
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

RULES = "outer", "misaligned", "ambiguous", "collapsed", "low-precision-sum"
RULES_HELP = (
    f"some of {', '.join(RULES)}, with commas between (default: `rules` of [tool.broadax] in "
    "pyproject.toml, or the first two)"
)
JSON_HELP = "write the findings and the number of operations read to this file"


class UsageError(argparse.ArgumentTypeError):
    pass


def _known(names: list[str]) -> list[str]:
    if unknown := [name for name in names if name not in RULES]:
        raise UsageError(f"unknown rule {unknown[0]!r}; the rules are {', '.join(RULES)}")
    return names


def rules_of_flag(text: str) -> list[str]:
    return _known([name.strip() for name in text.split(",")])


def _matches(glob: Sequence[str], path: Sequence[str]) -> bool:
    """Whether `glob` matches the start of `path`, part by part. `**` stands for any parts."""
    if not glob:
        return True
    if path and path[0] == ".." and glob[0] != "..":  # no wildcard leads out of the project
        return False
    if glob[0] == "**":
        return any(_matches(glob[1:], path[i:]) for i in range(len(path) + 1))
    return bool(path) and fnmatchcase(path[0], glob[0]) and _matches(glob[1:], path[1:])


def _definitions(filename: str, lineno: int) -> list[str]:
    """The names of the classes and functions that hold the line, outermost first."""
    nodes = ast.walk(ast.parse("".join(linecache.getlines(filename))))
    return [
        node.name
        for node in nodes
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        and node.lineno <= lineno <= (node.end_lineno or 0)
    ]


class Settings(NamedTuple):
    rules: list[str] | None = None
    ignore: Sequence[str] = ()
    folder: Path = Path()
    """That of the file, which the globs of `ignore` start from."""

    def ignores(self, finding: Any) -> bool:
        path = Path(os.path.relpath(Path(finding.filename).resolve(), self.folder))
        for glob, _, function in (entry.partition("::") for entry in self.ignore):
            if _matches(PurePosixPath(glob).parts, path.parts):
                names = ["**", *function.replace("::", ".").split(".")]
                if not function or _matches(names, _definitions(finding.filename, finding.lineno)):
                    return True
        return False


def _checked(table: Any, folder: Path) -> Settings:
    if not isinstance(table, dict):
        raise UsageError(f"it must be a table, not {table!r}")
    for key, value in table.items():
        if key not in ("rules", "ignore"):
            raise UsageError(f"unknown key {key!r}; the keys are rules and ignore")
        if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
            raise UsageError(f"{key} must be a list of strings, not {value!r}")
    for entry in table.get("ignore", ()):
        glob, colons, function = entry.partition("::")
        is_path = glob[:1] not in "/" and glob == glob.strip() and not {":", "\\"} & set(glob)
        if not is_path or (colons and not re.fullmatch(r"[^\s:()]+(::[^\s:()]+)*", function)):
            raise UsageError(f"{entry!r} in ignore is neither `relative/glob` nor `glob::function`")
    if table.get("rules") == []:
        raise UsageError(
            "rules is empty, so nothing would be checked; leave it out for the default"
        )
    rules = _known(table["rules"]) if "rules" in table else None
    return Settings(rules, table.get("ignore", ()), folder)


def _table_in(document: dict[str, Any]) -> Any:
    """`[tool.broadax]`. One that is spelled almost so would otherwise do nothing, unseen."""
    tables = {key: value for key, value in document.items() if key.lower() in ("tool", "tools")}
    inner = (
        f"{key}.{x}" for key, table in tables.items() if isinstance(table, dict) for x in table
    )
    for name in (*document, *inner):
        is_near = difflib.get_close_matches(name.lower().split(".")[-1], ["broadax"], cutoff=0.85)
        if is_near and (name != "tool.broadax" or name in document):
            raise UsageError(f"the table [{name}] is not read; it must be [tool.broadax]")
    tools = document.get("tool", {})
    return tools.get("broadax", {}) if isinstance(tools, dict) else tools


def settings(starts: Iterable[Path], rules: list[str] | None) -> Settings:
    """From the nearest `pyproject.toml` at or above the first start that has one.

    `rules` are those of a flag, which wins.
    """
    folders = (folder for start in map(Path.resolve, starts) for folder in (start, *start.parents))
    file = next(filter(Path.is_file, (folder / "pyproject.toml" for folder in folders)), None)
    if file is None:
        return Settings(rules)
    try:
        found = _checked(_table_in(tomllib.loads(file.read_text("utf-8-sig"))), file.parent)
    except (OSError, ValueError, UsageError) as error:
        raise UsageError(f"[tool.broadax] of {file}: {error}") from None
    return found._replace(rules=rules or found.rules)


def emptied(name: str) -> Path:
    """The JSON file. It is opened before the run, to fail early and to leave no old result."""
    path = Path(name).absolute()
    if path.suffix == ".py":  # most likely the script or a test, after a forgotten PATH
        raise UsageError(f"will not write JSON over {name}; give a path for it first")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
    except OSError as error:
        raise UsageError(f"cannot write {name}: {error.strerror}") from None
    return path


def entry_of(finding: Any) -> str:
    """As JSON, in which a symbolic size is a string."""
    fields = dataclasses.fields(finding)
    return json.dumps({field.name: getattr(finding, field.name) for field in fields}, default=str)


def write_json(path: Path, operations: int, entries: Iterable[str]) -> None:
    report = {"version": 1, "operations": operations, "findings": list(map(json.loads, entries))}
    path.write_text(json.dumps(report, indent=2) + "\n")


def summary(findings: int, ignored: int, operations: int) -> str:
    def count(number: int, noun: str) -> str:
        return f"{number} {noun}{'s' * (number != 1)}"

    unlisted = f", {ignored} ignored by pyproject.toml" * bool(ignored)
    return f"broadax: {count(findings, 'finding')}, {count(operations, 'operation')} read{unlisted}"
