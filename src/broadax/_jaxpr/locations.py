"""Reading an equation's traceback: which call made it, and on which line of the user's."""

import contextlib
import functools
import inspect
import sysconfig
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from traceback import walk_stack
from types import CodeType
from typing import Any

import jax

Frame = tuple[CodeType, int]
"""A code object and an instruction in it, which tells apart the operations on one line."""

_JAX = Path(jax.__file__).parent
_OURS = Path(__file__).parents[1]
_BETWEEN = (
    *(_OURS / name for name in ("_jaxpr/tap.py", "_internals.py")),
    *(Path(str(module.__file__)) for module in (contextlib, functools)),
)
"""Files that run in the middle of JAX's own code."""
_PYTHON = [Path(sysconfig.get_path(name)) for name in ("stdlib", "scripts")]
_PACKAGES = "site-packages", "dist-packages"


@functools.cache
def _in_jax(filename: str) -> bool:
    return Path(filename).is_relative_to(_JAX) or Path(filename) in _BETWEEN


@functools.cache
def _installed_as(filename: str) -> str | None:
    """The name of the module, if the file is in an installed package."""
    parts = Path(filename).with_suffix("").parts if filename else ()
    starts = [i + 1 for i, part in enumerate(parts) if part in _PACKAGES]
    return ".".join(parts[starts[-1] :]).removesuffix(".__init__") if starts else None


@functools.cache
def is_users(filename: str) -> bool:
    """Tests that are shipped inside a package count as the user's."""
    path = Path(filename)
    if filename.startswith("<frozen ") or any(map(path.is_relative_to, (_JAX, _OURS))):
        return False
    if _installed_as(filename):
        return path.match("test_*.py") or path.match("*_test.py")
    return not any(map(path.is_relative_to, _PYTHON))


def in_library(frame: Frame) -> bool:
    """Whether it is in an installed package other than broadax."""
    filename = frame[0].co_filename
    return bool(_installed_as(filename)) and not (is_users(filename) or _is_ours(filename))


def outside_jax(traceback: Any) -> Iterator[Frame]:
    """The frames that are not JAX's, innermost first. They end where the jaxpr's trace began."""
    frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return (frame for frame in frames if not _in_jax(frame[0].co_filename))


def call_site(traceback: Any) -> Frame | None:
    """The innermost frame outside JAX, a library's too. One `jnp` call's equations share it."""
    return next(outside_jax(traceback), None)


def inside_jax(traceback: Any) -> list[CodeType]:
    """What runs between the call site and the equation, innermost first."""
    codes = traceback.raw_frames()[0] if traceback else ()
    return list(takewhile(lambda code: _in_jax(code.co_filename), codes))


def first_of_the_users(frames: Iterable[Frame]) -> Frame | None:
    return next((frame for frame in frames if is_users(frame[0].co_filename)), None)


def user_frame(traceback: Any) -> Frame | None:
    """The innermost frame outside installed packages."""
    return first_of_the_users(outside_jax(traceback))


def callers() -> list[Frame]:
    """The frames that are running now, innermost first, but for JAX's and broadax's."""
    frames = ((frame.f_code, frame.f_lasti) for frame, _ in walk_stack(inspect.currentframe()))
    return [f for f in frames if not (_in_jax(f[0].co_filename) or _is_ours(f[0].co_filename))]


@functools.cache
def _is_ours(filename: str) -> bool:
    return Path(filename).is_relative_to(_OURS)


def line_and_libraries(frames: Iterable[Frame]) -> tuple[Frame, list[Frame]]:
    """The first frame that is the user's, and those of other packages before it.

    If none is the user's, as for a command that a package installs, the first has to do.
    """
    passed: list[Frame] = []
    for frame in frames:
        filename = frame[0].co_filename
        if is_users(filename):
            return frame, [f for f in passed if _installed_as(f[0].co_filename)]
        if not _is_ours(filename):
            passed.append(frame)
    return passed[0], []


def function_name(frame: Frame) -> str:
    """Of a frame in an installed package, less its private modules: `optax.losses.huber_loss`."""
    code, _ = frame
    package, *modules = (_installed_as(code.co_filename) or "").split(".")
    public = takewhile(lambda name: not name.startswith("_"), modules)
    return ".".join([package, *public, code.co_qualname.partition(".<locals>")[0]])


@functools.lru_cache(maxsize=4096)
def _line(code: CodeType, instruction: int) -> int:
    lines = (n for start, stop, n in code.co_lines() if start <= instruction < stop)
    return next(lines, None) or code.co_firstlineno


def file_and_line(frame: Frame) -> tuple[str, int]:
    return frame[0].co_filename, _line(*frame)


def place_of(eqn: Any) -> tuple[str, int]:
    """The user's file and line. Failing that, where broadax was called from."""
    return file_and_line(user_frame(eqn.source_info.traceback) or line_and_libraries(callers())[0])
