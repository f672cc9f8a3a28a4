"""`python -m broadax`: running a script or a module under `watch`.

JAX reads its environment as it is imported. So nothing here imports it, or the rest of broadax,
until the script has.
"""

import argparse
import importlib
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

RULES = "outer", "misaligned", "ambiguous", "low-precision-sum"


def _rules(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in RULES]:
        raise argparse.ArgumentTypeError(
            f"unknown rule {unknown[0]!r}; the rules are {', '.join(RULES)}"
        )
    return names


def _options() -> argparse.Namespace:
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
    options = parser.parse_args()
    if not (options.m or options.script):
        parser.error("give a script, or -m and a module")
    if not options.m and not os.path.exists(options.script[0]):
        parser.error(f"cannot open {options.script[0]}")
    return options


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


def _run(options: argparse.Namespace) -> None:
    if options.m:
        sys.argv = [*options.m, *options.script]  # argparse ends the first at a `--`
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = options.script
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")


def main() -> None:
    options, watching, reports = _options(), ExitStack(), []

    def start() -> None:
        watch = importlib.import_module("broadax").watch
        reports.append(watching.enter_context(watch("record", rules=options.rules)))

    if "jax" in sys.modules:
        start()
    else:
        del sys.modules["broadax"]  # its `__init__` has left it empty
        sys.meta_path.insert(0, _AfterImport(start))
    ending = SystemExit()
    try:
        with watching:
            _run(options)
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
