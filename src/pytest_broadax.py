"""The pytest plugin: `pytest --broadax` runs each test under `broadax.watch`.

pytest loads this wherever broadax is installed, so it lies outside the package, whose import would
import JAX. That waits until the first test, after the `conftest.py` files have set JAX up.
Its hooks are in the old style, which every pytest from 7.0 on knows.
"""

import os
import shlex
import textwrap
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

import _broadax_gate as gate


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("broadax", "accidental broadcasts in JAX")
    # Two flags, since one with an optional value would swallow the path in `--broadax tests`.
    flag: dict[str, Any] = {"action": "store_const", "dest": "broadax"}
    group.addoption("--broadax", const="fail", help="fail each test that has a finding", **flag)
    group.addoption("--broadax=warn", const="warn", help="only list the findings", **flag)
    group.addoption(
        "--broadax-rules", type=gate.rules_of_flag, metavar="RULES", help=gate.RULES_HELP
    )
    group.addoption(
        "--broadax-json", metavar="PATH", help=f"{gate.JSON_HELP}; alone, it implies --broadax=warn"
    )


def _joined(arguments: Sequence[Any]) -> list[str]:
    """With our `--flag value` as `--flag=value`, so that the value cannot pass for a test path."""
    joined: list[str] = []
    for argument in map(str, arguments):
        is_value = joined[-1:] in (["--broadax-json"], ["--broadax-rules"]) and argument[:1] != "-"
        joined.append(f"{joined.pop()}={argument}" if is_value else argument)
    return joined


def _is_misread(config: pytest.Config) -> bool:
    """pytest looks for its settings before it knows our flags, beside what it takes for tests."""
    given = shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), config.invocation_params.args
    return any(len(_joined(arguments)) < len(arguments) for arguments in given)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    if _is_misread(early_config):  # so load nothing, since `pytest_cmdline_main` starts over
        args.clear()
        early_config.known_args_namespace.noconftest = True


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Any:
    if not _is_misread(config):
        return None
    if options := os.environ.get("PYTEST_ADDOPTS"):
        os.environ["PYTEST_ADDOPTS"] = shlex.join(_joined(shlex.split(options)))
    return pytest.main(_joined(config.invocation_params.args), config.invocation_params.plugins)


def pytest_configure(config: pytest.Config) -> None:
    option, here = config.option, config.invocation_params.dir
    if not (option.broadax or option.broadax_json):
        return
    tested = [here / argument.partition("::")[0] for argument in option.file_or_dir[:1]]
    writes = option.broadax_json and not hasattr(config, "workerinput")
    try:
        settings = gate.settings([*tested, here], option.broadax_rules)
        output = gate.emptied(option.broadax_json) if writes else None
    except gate.UsageError as error:
        raise pytest.UsageError(f"broadax: {error}") from None
    config.pluginmanager.register(_Plugin(option.broadax == "fail", settings, output))


def _heading(finding: Any) -> str:
    return f"{finding.filename}:{finding.lineno}: {finding.rule}"


def _body(finding: Any) -> str:
    from broadax._audit.report import origins_in_words

    lines = *origins_in_words(finding), textwrap.fill(finding.message, 94)
    return textwrap.indent("\n".join(lines), "  ")


class _Plugin:
    """Under pytest-xdist, what is found travels from the workers on their tests' reports."""

    def __init__(self, fails: bool, settings: gate.Settings, output: Path | None) -> None:
        self.fails, self.settings, self.output = fails, settings, output
        self.running: Any = None
        """The watch's report. Its findings are those that no test report has taken yet."""
        self.failures: dict[str, list[str]] = {}
        """For each phase of this test, its findings. A rerun would not be told of them again."""
        self.seen: dict[str, list[tuple[str, str, str]]] = {}
        """For each line and rule, and each test that has reached it: its id, text and JSON."""
        self.ignored: set[str] = set()
        self.operations = 0

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, None]:
        import broadax

        self.failures = {}
        with broadax.watch("record", rules=self.settings.rules) as self.running:
            yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, None]:
        outcome = yield
        if call.when == "setup" or not self.running:  # a fixture's findings are the test's
            return
        report = outcome.get_result()
        pending = self.running.findings
        kept = [finding for finding in pending if not self.settings.ignores(finding)]
        found = [(_heading(finding), _body(finding), gate.entry_of(finding)) for finding in kept]
        ignored = [_heading(finding) for finding in pending if finding not in kept]
        report.broadax = found, ignored, self.running.operations * (call.when == "teardown")
        pending.clear()
        texts = self.failures.setdefault(call.when, [])
        texts += (f"{heading}\n{body}" for heading, body, _ in found)
        if texts and self.fails and report.passed:
            report.outcome, report.longrepr = "failed", "\n\n".join(texts)
            vars(report).pop("wasxfail", None)  # or pytest would not count the failure

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        found, ignored, operations = getattr(report, "broadax", ((), (), 0))
        for heading, body, entry in found:
            self.seen.setdefault(heading, []).append((report.nodeid, body, entry))
        self.ignored.update(ignored)
        self.operations += operations

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # A test that is skipped, or that fails as expected, cannot fail for its finding.
        if self.fails and self.seen and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self.output:
            entries = (min(tests)[2] for _, tests in sorted(self.seen.items()))
            gate.write_json(self.output, self.operations, entries)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section(gate.summary(len(self.seen), len(self.ignored), self.operations))
        for heading, tests in sorted(self.seen.items()):
            first, body, _ = min(tests)
            more = f" and {len(tests) - 1} more" * (len(tests) > 1)
            terminalreporter.line(f"{heading}, in {first}{more}\n{body}")
