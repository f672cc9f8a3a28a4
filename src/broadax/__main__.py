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
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

RULES = "outer", "misaligned", "ambiguous", "low-precision-sum"


def _rules(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in RULES]:
        raise argparse.ArgumentTypeError(
            f"unknown rule {unknown[0]!r}; the rules are {', '.join(RULES)}"
        )
    return names


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m broadax",
        usage="%(prog)s [-h] [--rules RULES] (script.py | -m module) [args ...]",
        description="Runs a program, and reports its accidental broadcasts. Exits with 1 if there "
        "are any, and otherwise with the program's own status.",
        epilog="`# broadax: ignore` at the end of a line silences it.",
    )
    parser.add_argument(
        "--rules",
        type=_rules,
        help=f"some of {', '.join(RULES)}, with commas between (default: the first two)",
    )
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
        spec = _spec_of(name)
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


def main() -> None:
    options, watching, reports = _parser().parse_args(), ExitStack(), []

    def start() -> None:
        watch = importlib.import_module("broadax").watch
        reports.append(watching.enter_context(watch("record", rules=options.rules)))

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
        found = bool(reports and reports[0].findings)
        if found:
            print(f"\nbroadax: {reports[0]}")
        else:
            print("broadax: 0 findings" + ": JAX was not imported" * (not reports), file=sys.stderr)
    raise SystemExit(1) if found and not isinstance(ending.code, str) else ending


if __name__ == "__main__":
    main()
