"""`watch` and `strict`: auditing code as it runs, once."""

import functools
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from traceback import extract_tb
from typing import Any, ParamSpec, TypeVar

from .._drawing.words import source_line
from .._integers.arguments import check_callable
from .._integers.errors import BroadcastError, BroadcastWarning
from .._integers.explanation import broadcast_diagram
from .._integers.shapes import common_shape
from .._jaxpr.tap import Event, Handover, tapped
from . import live, memory
from .findings import as_broadcast, as_finding
from .origins import Origin
from .report import Finding, Report, origins_in_words
from .rules import LOW_PRECISION_SUM, checked
from .trails import Call

Params = ParamSpec("Params")
Result = TypeVar("Result")

ACTIONS = "record", "warn", "raise"


def _described(finding: Finding) -> str:
    what = "low-precision sum" if finding.rule == LOW_PRECISION_SUM else "accidental broadcast"
    headline = f"{what} at {finding.filename}:{finding.lineno} [{finding.rule}]"
    headline += f"\n    {source_line(finding.filename, finding.lineno)}".rstrip()
    headline = "\n".join([headline, *origins_in_words(finding)])
    if common_shape(finding.operand_shapes) != finding.shape:  # a sum, or a matmul
        return f"{headline}\n\n{finding.message}"
    diagram = broadcast_diagram(finding.operand_shapes, finding.shape)
    return replace(diagram, headline=headline, remarks=(*diagram.remarks, finding.message)).text()


class _Guard:
    """Swallows the audit's own exceptions, so that the user's program goes on. The first warns."""

    has_warned = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self.has_warned:
            self.has_warned = True
            frame = extract_tb(traceback)[-1]
            warnings.warn(
                f"broadax could not audit an operation, so it may miss accidents. The program is "
                f"not affected. This is a bug in broadax: {error!r} at {frame.filename}:"
                f"{frame.lineno}",
                RuntimeWarning,
                stacklevel=1,
            )
        return True


class _Watcher:
    """The `Listener` of one watch. As a decorator it has no report, and only warns or raises."""

    def __init__(
        self, action: str, rules: frozenset[str], report: Report | None, guard: _Guard
    ) -> None:
        self.action, self.rules, self.report, self.guard = action, rules, report, guard
        self.lines: set[Hashable] = set()
        self.heard: weakref.WeakKeyDictionary[live.Summary, set[Any]] = weakref.WeakKeyDictionary()
        """For each summary, the calling lines that have been reported, so that a loop is cheap."""

    def hear(self, event: Event) -> Callable[[Sequence[Any]], None]:
        origins: dict[int, Origin] = {}
        new: list[Finding] = []
        refusal = ""
        with self.guard:
            summary, call, origins = live.read(event, self.rules)
            if self.report:  # which is frozen to its readers
                total = self.report.operations + summary.operations
                object.__setattr__(self.report, "operations", total)
            if summary.alarms or (summary.broadcasts and self.report):
                heard = self.heard.setdefault(summary, set())
                if (lines := (call.line, call.callback and call.callback.line)) not in heard:
                    new, refusal = self.place(summary, call)
                    if not refusal:
                        heard.add(lines)
        if refusal:
            raise BroadcastError(refusal)
        for finding in new if self.action == "warn" else ():
            message = "\n  ".join(
                [f"[{finding.rule}] {finding.message}", *origins_in_words(finding)]
            )
            warnings.warn_explicit(message, BroadcastWarning, finding.filename, finding.lineno)

        def remember(results: Sequence[Any]) -> None:
            with self.guard:
                for i, origin in origins.items():
                    memory.remember(results[i], origin)

        return remember

    def follow(self, value: Any) -> Handover:
        handover = None
        with self.guard:
            handover = memory.follow(value)

        def guarded(new: Any) -> None:
            with self.guard:
                if handover:
                    handover(new)

        return guarded

    def is_new(self, *line: Hashable) -> bool:
        known = line in self.lines
        self.lines.add(line)
        return not known

    def place(self, summary: live.Summary, call: Call) -> tuple[list[Finding], str]:
        """Fills the report. Gives the new findings, and the message to raise, if there is one."""
        findings = list(filter(None, (as_finding(note.completed(call)) for note in summary.alarms)))
        # A collapse is heard later than its outer product, which may have been reported then.
        findings = [
            f
            for f in findings
            if f.rule != "collapsed" or (f.filename, f.lineno, "outer") not in self.lines
        ]
        new = [f for f in findings if self.is_new(f.filename, f.lineno, f.rule)]
        if self.report:
            self.report.findings.extend(new)
            for entry in (as_broadcast(note, call.frames) for note in summary.broadcasts):
                if self.is_new(entry.filename, entry.lineno, entry.operation, entry.backward):
                    self.report.broadcasts.append(entry)
        return new, "\n\n".join(map(_described, findings)) if self.action == "raise" else ""


def watch(
    action: str = "warn", *, rules: Collection[str] | None = None
) -> AbstractContextManager[Report]:
    """A context in which each JAX operation is audited as it happens.

    The code inside runs once, as it would without it: eagerly or under any transform, with the same
    values and the same compiled programs. A jitted function is read before its first call there,
    also if it was compiled earlier, or when it is lowered ahead of time. Only the thread that
    enters the context is watched.

    The context gives a `Report`, which fills as the code runs. A line is reported once for each
    rule, and not at all if its statement has the comment `# broadax: ignore` or
    `# broadax: ignore[rule]`. Once it has ended it can be entered again, for a new report. If the
    audit itself fails on an operation, that gives one `RuntimeWarning`, and the code goes on.

    Args:
        action: What a finding does besides joining the report: `"record"` nothing, `"warn"` a
            `BroadcastWarning` at the user's line, and `"raise"` a `BroadcastError`, in the place of
            the operation or the jitted call.
        rules: The rules to apply, of `"outer"`, `"misaligned"`, `"ambiguous"`, `"collapsed"` and
            `"low-precision-sum"`. By default, the first two.

    Raises:
        ValueError: For an unknown action or rule.
        TypeError: If `rules` is no collection of names.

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
    return _Watch(action, checked(rules))


class _Watch(AbstractContextManager[Report]):
    def __init__(self, action: str, rules: frozenset[str]) -> None:
        self.action, self.rules, self.guard = action, rules, _Guard()
        self.running: AbstractContextManager[None] | None = None

    def __enter__(self) -> Report:
        if self.running:
            raise RuntimeError("this watch is running already. To nest two, call `watch` again.")
        report = Report([], [])
        self.running = tapped(_Watcher(self.action, self.rules, report, self.guard))
        self.running.__enter__()
        return report

    def __exit__(self, *error: Any) -> None:
        running, self.running = self.running, None
        if running:
            running.__exit__(None, None, None)

    def __call__(self, fn: Callable[Params, Result]) -> Callable[Params, Result]:
        """As a decorator. Nobody could read a report."""

        @functools.wraps(fn, updated=())
        def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> Result:
            with tapped(_Watcher(self.action, self.rules, None, self.guard)):
                return fn(*args, **kwargs)

        return wrapper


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
    return _Watch("raise", checked(rules))(fn)
