"""`watch` and `strict`: auditing code as it runs, once."""

import functools
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from .._drawing.words import source_line
from .._integers.arguments import check_callable
from .._integers.errors import BroadcastError, BroadcastWarning
from .._integers.explanation import broadcast_diagram
from .._integers.shapes import common_shape
from .._jaxpr.tap import Event, Handover, tapped
from . import live, memory
from .notes import as_broadcast, as_finding
from .report import Finding, Report
from .rules import LOW_PRECISION_SUM, checked

Params = ParamSpec("Params")
Result = TypeVar("Result")

ACTIONS = "record", "warn", "raise"


def _described(finding: Finding) -> str:
    what = "low-precision sum" if finding.rule == LOW_PRECISION_SUM else "accidental broadcast"
    headline = f"{what} at {finding.filename}:{finding.lineno} [{finding.rule}]"
    headline += f"\n    {source_line(finding.filename, finding.lineno)}".rstrip()
    if common_shape(finding.operand_shapes) != finding.shape:  # a sum, or a matmul
        return f"{headline}\n\n{finding.message}"
    diagram = broadcast_diagram(finding.operand_shapes, finding.shape)
    return replace(diagram, headline=headline, remarks=(*diagram.remarks, finding.message)).text()


class _Watcher:
    """A `Listener`. Without a report, it only acts."""

    def __init__(self, action: str, rules: frozenset[str], report: Report | None) -> None:
        self.action, self.rules, self.report = action, rules, report
        self.lines: set[Hashable] = set()
        self.heard: weakref.WeakKeyDictionary[live.Reading, set[Any]] = weakref.WeakKeyDictionary()
        """The lines that each reading has been placed from."""

    def hear(self, event: Event) -> Callable[[Sequence[Any]], None]:
        reading, origins = live.read(event, self.rules)
        if reading.alarms or (reading.broadcasts and self.report):
            heard = self.heard.setdefault(reading, set())
            if event.user_frame not in heard:
                self.place(reading, event)
                heard.add(event.user_frame)

        def remember(results: Sequence[Any]) -> None:
            for i, origin in origins.items():
                memory.remember(results[i], origin)

        return remember

    def follow(self, value: Any) -> Handover:
        return memory.follow(value)

    def is_new(self, *line: Hashable) -> bool:
        known = line in self.lines
        self.lines.add(line)
        return not known

    def place(self, reading: live.Reading, event: Event) -> None:
        callers = event.callers()
        findings = list(filter(None, (as_finding(note, callers) for note in reading.alarms)))
        new = [f for f in findings if self.is_new(f.filename, f.lineno, f.rule)]
        if self.report:
            self.report.findings.extend(new)
            for entry in (as_broadcast(note, callers) for note in reading.broadcasts):
                if self.is_new(entry.filename, entry.lineno, entry.operation, entry.backward):
                    self.report.broadcasts.append(entry)
        if self.action == "raise" and findings:
            raise BroadcastError("\n\n".join(map(_described, findings)))
        for finding in new if self.action == "warn" else ():
            message = f"[{finding.rule}] {finding.message}"
            warnings.warn_explicit(message, BroadcastWarning, finding.filename, finding.lineno)


def watch(
    action: str = "warn", *, rules: Collection[str] | None = None
) -> AbstractContextManager[Report]:
    """A context in which each JAX operation is audited as it happens.

    The code inside runs once, as it would without it: eagerly or under any transform, with the same
    values and the same compiled programs. A jitted function is read before its first call there,
    also if it was compiled earlier, or when it is lowered ahead of time. Only the thread that
    enters the context is watched.

    The context gives a `Report`, which fills as the code runs. A line is reported once for each
    rule, and not at all if it ends in `# broadax: ignore` or `# broadax: ignore[rule]`.

    Args:
        action: What a finding does besides joining the report: `"record"` nothing, `"warn"` a
            `BroadcastWarning` at the user's line, and `"raise"` a `BroadcastError`, in the place of
            the operation or the jitted call.
        rules: The rules to apply, of `"outer"`, `"misaligned"`, `"ambiguous"` and
            `"low-precision-sum"`. By default, the first two.

    Raises:
        ValueError: For an unknown action or rule.

    Examples:
        >>> scores = jnp.ones((3, 3))
        >>> with bx.watch("record") as report:
        ...     weights = scores / scores.sum(1)
        >>> [finding.rule for finding in report.findings]
        ['misaligned']
    """
    if action not in ACTIONS:
        raise ValueError(
            f"unknown action {action!r}; the actions are {', '.join(map(repr, ACTIONS))}"
        )
    return _watching(action, checked(rules))


@contextmanager
def _watching(action: str, rules: frozenset[str]) -> Iterator[Report]:
    report = Report([], [])
    with tapped(_Watcher(action, rules, report)):
        yield report


def strict(
    fn: Callable[Params, Result], *, rules: Collection[str] = ("outer",)
) -> Callable[Params, Result]:
    """`fn`, called once under `watch("raise")`.

    Under `jit` the check happens while tracing, and the compiled program is that of `fn`.

    Args:
        fn: Any function, traceable or not.
        rules: The rules to apply, as for `watch`.

    Raises:
        BroadcastError: When called, naming the line, its fix, and how to mark it as meant.

    Examples:
        >>> @bx.strict
        ... def distances(a, b):
        ...     return jnp.abs(a[:, None] - b)
        >>> distances(jnp.ones(3), jnp.ones(4)).shape
        (3, 4)
    """
    check_callable(fn, "strict")
    chosen = checked(rules)

    @functools.wraps(fn, updated=())
    def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        with tapped(_Watcher("raise", chosen, None)):
            return fn(*args, **kwargs)

    return wrapper
