"""Reading an equation's traceback: which call made it, and on which line of the user's."""

import functools
import inspect
import sysconfig
from pathlib import Path
from traceback import walk_stack
from types import CodeType
from typing import Any

import jax

Frame = tuple[CodeType, int]
"""A code object and an instruction in it, which tells apart the operations on one line."""

_JAX = Path(jax.__file__).parent
_LIBRARIES = (Path(__file__).parents[1], Path(sysconfig.get_path("stdlib")))


@functools.cache
def _in_jax(filename: str) -> bool:
    return Path(filename).is_relative_to(_JAX)


@functools.cache
def _in_library(filename: str) -> bool:
    path = Path(filename)
    return (
        filename.startswith("<frozen ")
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or any(map(path.is_relative_to, (_JAX, *_LIBRARIES)))
    )


def _frames(traceback: Any) -> Any:
    """Innermost first. JAX cuts them off where the enclosing jaxpr was traced."""
    return zip(*traceback.raw_frames(), strict=True) if traceback else ()


def call_site(traceback: Any) -> Frame | None:
    """The call into JAX, from anywhere. The equations of one `jnp` call share it."""
    return next((f for f in _frames(traceback) if not _in_jax(f[0].co_filename)), None)


def user_frame(traceback: Any) -> Frame | None:
    """The innermost frame outside installed packages."""
    return next((f for f in _frames(traceback) if not _in_library(f[0].co_filename)), None)


def caller_frame() -> Frame:
    """Where broadax was called from, for operations that no frame of the user's is behind."""
    stack = [(frame.f_code, frame.f_lasti) for frame, _ in walk_stack(inspect.currentframe())]
    return next((f for f in stack if not _in_library(f[0].co_filename)), stack[-1])


def file_and_line(frame: Frame) -> tuple[str, int]:
    code, instruction = frame
    lines = (n for start, stop, n in code.co_lines() if start <= instruction < stop)
    return code.co_filename, next(lines, None) or code.co_firstlineno
