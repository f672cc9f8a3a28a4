"""The pytest plugin: `pytest --broadax` runs each test under `broadax.watch`.

pytest loads this wherever broadax is installed, so it lies outside the package, whose import would
import JAX. That waits until the first test, after the `conftest.py` files have set JAX up.
"""

import argparse
import textwrap
from collections.abc import Generator
from typing import Any

import pytest

RULES = "outer", "misaligned", "ambiguous", "low-precision-sum"


def _rule_names(text: str) -> list[str]:
    names = text.replace(" ", "").split(",")
    if not set(names) <= set(RULES):
        raise argparse.ArgumentTypeError(f"{text!r} has an unknown rule; choose from {RULES}")
    return names


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("broadax", "accidental broadcasts in JAX")
    # Two flags, since one with an optional value would swallow the path in `--broadax tests`.
    flag: dict[str, Any] = {"action": "store_const", "dest": "broadax"}
    group.addoption("--broadax", const="fail", help="fail each test that has a finding", **flag)
    group.addoption("--broadax=warn", const="warn", help="only list the findings", **flag)
    group.addoption(
        "--broadax-rules",
        type=_rule_names,
        metavar="RULES",
        help=f"some of {', '.join(RULES)}, with commas between (default: the first two)",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.option.broadax:
        config.pluginmanager.register(_Plugin(config.option.broadax, config.option.broadax_rules))


def _heading(finding: Any) -> str:
    return f"{finding.filename}:{finding.lineno}: {finding.rule}"


def _paragraph(heading: str, message: str) -> str:
    return f"{heading}\n{textwrap.fill(message, 96, initial_indent='  ', subsequent_indent='  ')}"


class _Plugin:
    """Under pytest-xdist, findings travel from the workers on their tests' reports."""

    def __init__(self, action: str, rules: list[str] | None) -> None:
        self.action, self.rules = action, rules
        self.pending: list[Any] = []
        """The running test's findings that no report has taken yet."""
        self.seen: dict[str, tuple[str, list[str]]] = {}
        """For each line and rule: the message, and the tests."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, Any]:
        import broadax

        with broadax.watch("record", rules=self.rules) as report:
            self.pending = report.findings
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, Any]:
        report = yield
        if call.when == "setup" or not self.pending:  # a fixture's findings are the test's
            return report
        report.broadax = [(_heading(finding), finding.message) for finding in self.pending]
        self.pending.clear()
        if self.action == "fail" and report.passed:
            report.outcome = "failed"
            report.longrepr = "\n\n".join(_paragraph(*entry) for entry in report.broadax)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for heading, message in getattr(report, "broadax", ()):
            self.seen.setdefault(heading, (message, []))[1].append(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        count = len(self.seen)
        terminalreporter.section(f"broadax: {count} finding{'s' * (count != 1)}")
        for heading, (message, (first, *rest)) in sorted(self.seen.items()):
            tests = first + f" and {len(rest)} more" * bool(rest)
            terminalreporter.line(_paragraph(f"{heading}, in {tests}", message))
