"""`python -m broadax`: running a script or a module under `watch`.

JAX reads its environment as it is imported. So nothing here imports it, or the rest of broadax,
until the script has.
"""

import argparse
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import _broadax_gate as gate


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m broadax",
        usage="%(prog)s [-h] [--rules RULES] [--json PATH] (script.py | -m module) [args ...]",
        description="Runs a program, and reports its accidental broadcasts. Exits with 1 if there "
        "are any, with 2 after a usage error, and otherwise with the program's own status.",
        epilog="`# broadax: ignore` in a statement silences it. So does `ignore` of "
        "[tool.broadax] in pyproject.toml.",
    )
    parser.add_argument("--rules", type=gate.rules_of_flag, help=gate.RULES_HELP)
    parser.add_argument("--json", metavar="PATH", help=gate.JSON_HELP)
    parser.add_argument("-m", nargs=argparse.REMAINDER, help="a module, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    return parser


class _AfterImport:
    """A finder that calls `then` once JAX, or broadax and so JAX, has been imported."""

    def __init__(self, then: Callable[[], None]) -> None:
        self.then = then

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in ("jax", "broadax"):
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in finders)))
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            sys.meta_path.remove(self)
            del spec.loader.exec_module
            execute(module)
            self.then()

        spec.loader.exec_module = exec_module
        return spec


def _spec_of(name: str) -> ModuleSpec | None:
    """As for `python -m`: the packages around it are imported, and a package is its `__main__`."""
    try:
        spec = importlib.util.find_spec(name) if name[:1] not in "." else None
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise  # by a package's own code
    is_package = spec and spec.submodule_search_locations is not None
    return _spec_of(f"{name}.__main__") if is_package else spec


def _load(options: argparse.Namespace) -> tuple[CodeType, ModuleType]:
    """The program and its empty module. Sets `sys.argv` and `sys.path` as Python would."""
    spec: Any
    if options.m:
        name = options.m[0]
        sys.argv = ["-m", *options.m[1:], *options.script]  # argparse ends the first at a `--`
        spec = None if name == "__main__" else _spec_of(name)  # which would be this module
        if spec is None or spec.loader.get_code(spec.name) is None:
            _parser().error(f"No module named {name}, or none that can be run")
        sys.argv[0] = spec.origin
    else:
        sys.argv = options.script[options.script[:1] == ["--"] :]
        if not sys.argv:
            _parser().error("give a script, or -m and a module")
        path = os.path.abspath(sys.argv[0])
        folder = pkgutil.get_importer(path)  # or a zip file
        spec = folder.find_spec("__main__") if folder else None
        if not spec and (folder or not os.access(path, os.R_OK)):
            _parser().error(f"cannot open {sys.argv[0]}")
        if folder or not sys.flags.safe_path:
            sys.path[: not sys.flags.safe_path] = [
                path if folder else os.path.dirname(os.path.realpath(path))
            ]
        if not spec:
            module = ModuleType("__main__")
            module.__file__ = path
            with open(path, "rb") as file:
                code = pkgutil.read_code(file) if path.endswith(".pyc") else None
                return code or compile(file.read(), path, "exec", dont_inherit=True), module
    module = importlib.util.module_from_spec(spec)
    module.__name__ = "__main__"
    return spec.loader.get_code(spec.name), module


def _finish(reports: list[Any], settings: gate.Settings, output: Path | None) -> bool:
    """Tells what was found, and gives whether that is anything."""
    every, operations = (reports[0].findings, reports[0].operations) if reports else ([], 0)
    kept = [finding for finding in every if not settings.ignores(finding)]
    if output:
        gate.write_json(output, operations, map(gate.entry_of, kept))
    if kept:
        print(f"\nbroadax: {replace(reports[0], findings=kept)}")
    else:
        summary = gate.summary(0, len(every), operations)
        print(summary + ": JAX was not imported" * (not reports), file=sys.stderr)
    return bool(kept)


def main() -> None:
    options, watching, reports = _parser().parse_args(), ExitStack(), []
    script = [] if options.m else [name for name in options.script if name != "--"][:1]
    try:
        settings = gate.settings([*map(Path, script), Path()], options.rules)
        output = None if options.json is None else gate.emptied(options.json)
    except gate.UsageError as error:
        _parser().error(str(error))

    def start() -> None:
        watch = importlib.import_module("broadax").watch
        reports.append(watching.enter_context(watch("record", rules=settings.rules)))

    if "jax" in sys.modules:
        start()
    else:
        del sys.modules["broadax"]  # its `__init__` has left it empty
        sys.meta_path.insert(0, _AfterImport(start))
    code, module = _load(options)
    # It stays after the program has ended, as it would not under `runpy`: `atexit` may pickle.
    sys.modules["__main__"] = module
    ending = SystemExit()
    try:
        with watching:
            exec(code, vars(module))
    except SystemExit as error:
        ending = error
    finally:
        found = _finish(reports, settings, output)
    raise SystemExit(1) if found and not isinstance(ending.code, str) else ending


if __name__ == "__main__":
    main()
