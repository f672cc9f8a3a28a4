"""`python -m broadax` and `pytest --broadax`, each in a process of its own."""

import dataclasses
import json
import re
import subprocess
import sys
import textwrap

import pytest

import _broadax_gate as gate
import broadax as bx
from broadax._audit.rules import RULES


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Writes the files, and runs Python beside them."""
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)

    def run(arguments, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text).lstrip())
        command = [sys.executable, *arguments.split()]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


def test_both_know_every_rule():
    assert tuple(RULES) == gate.RULES


@pytest.mark.slow
@pytest.mark.parametrize("target", ["train.py", "-- train.py", "-m train", "."])
def test_a_script_runs_as_under_python(python, target):
    script = """
        import atexit, os, pickle, sys
        assert "jax" not in sys.modules
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax, helper
        jax.config.update("jax_platforms", "cpu")
        class Config: ...
        atexit.register(lambda: print(len(pickle.dumps(Config()))))
        print(__name__, sys.argv[1:], jax.device_count(), jax.numpy.ones(1).dtype, helper.VALUE)
        sys.exit(7)
    """
    arguments = f"{target} --help --rules x -m -- y"
    plain = python(arguments, train=script, __main__=script, helper="VALUE = 5")
    watched = python(f"-m broadax {arguments}")
    assert "3 float64 5" in plain.stdout
    assert (watched.returncode, watched.stdout) == (7, plain.stdout)
    summary = watched.stderr.removeprefix(plain.stderr)
    assert re.fullmatch(r"broadax: 0 findings, [12] operations? read\n", summary)


FAULTY = """
    import broadax as bx
    import jax.numpy as jnp
    square = bx.broadcast_to(1.0, (3, 3))
    jnp.ones((3, 1)) - jnp.ones(3)
    square * jnp.ones(3)
    print("done")
"""


@pytest.mark.parametrize(
    ("options", "finding"), [("", "outer  s.py:4"), ("--rules ambiguous", "ambiguous  s.py:5")]
)
def test_findings_are_printed_and_set_the_status(python, options, finding):
    result = python(f"-m broadax {options} s.py", s=FAULTY)
    assert result.returncode == 1
    assert result.stdout.startswith("done\n\nbroadax: 1 finding,")
    assert finding in result.stdout


@pytest.mark.slow
def test_an_exception_passes_through_after_the_report(python):
    result = python("-m broadax s.py", s=FAULTY + "    raise KeyError('lost')")
    assert result.returncode == 1
    assert "s.py:4" in result.stdout
    assert result.stderr.endswith("KeyError: 'lost'\n")


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        ("--help", 0, "--rules"),
        ("", 2, "give a script"),
        ("absent.py", 2, "cannot open absent.py"),
        ("-m absent", 2, "No module named absent"),
        ("-m absent.inner", 2, "No module named absent.inner"),
        ("-m .s", 2, "No module named .s"),
        (".", 2, "cannot open ."),
        ("--rules inner s.py", 2, "unknown rule 'inner'"),
        ("-m __main__", 2, "No module named __main__"),
        ("--json s.py", 2, "will not write JSON over s.py"),
        ("--json . s.py", 2, "cannot write ."),
        ("s.py", 0, "JAX was not imported"),
    ],
)
def test_the_command_explains_itself(python, arguments, status, phrase):
    result = python(f"-m broadax {arguments}", s="")
    assert result.returncode == status
    assert phrase in result.stdout + result.stderr


@pytest.mark.slow
def test_the_command_reads_pyproject_and_writes_json(python, tmp_path):
    table = '[tool.broadax]\nrules = ["outer", "ambiguous"]\nignore = ["old*.py::known"]'
    (tmp_path / "pyproject.toml").write_text(table)
    old = "import jax.numpy as jnp\ndef known(): jnp.ones((3, 1)) - jnp.ones(3)\nknown()"
    script = FAULTY + "    import old, os; os.chdir('..')"
    result = python("-m broadax --json out/f.json <é>.py", old=old, **{"<é>": script})
    assert result.returncode == 1
    written = json.loads((tmp_path / "out/f.json").read_text())
    assert list(written) == ["version", "operations", "findings"]
    assert written["version"] == 1
    assert f"{written['operations']} operations read" in result.stdout
    first, second = written["findings"]
    assert list(first) == [field.name for field in dataclasses.fields(bx.Finding)]
    place = [str(tmp_path / "<é>.py"), 4]
    assert (first["rule"], second["rule"]) == ("outer", "ambiguous")
    assert (first["operand_shapes"], first["origins"]) == ([[3, 1], [3]], [place, place])
    result = python("-m broadax old.py")
    assert result.returncode == 0
    assert "1 ignored by pyproject.toml" in result.stderr


@pytest.mark.parametrize(("command", "status"), [("broadax s.py", 2), ("pytest --broadax", 4)])
def test_a_bad_table_is_a_usage_error(python, tmp_path, command, status):
    (tmp_path / "pyproject.toml").write_text("[tool.broadax]\nrule = []")
    result = python(f"-m {command}", s="print('ran')")
    assert (result.returncode, result.stdout) == (status, "")
    assert "unknown key 'rule'" in result.stderr


TESTS = """
    import jax, jax.numpy as jnp, pytest
    loss = jax.jit(lambda a, b: (a - b).mean())
    @pytest.mark.parametrize("again", range(2))
    def test_accident(again):
        loss(jnp.ones((3, 1)), jnp.ones(3))
    @pytest.fixture
    def normalized():
        a = jnp.ones((3, 3))
        return a / a.sum(1)
    def test_fixture(normalized): ...
    @pytest.fixture(scope="module")
    def marked():
        return jnp.ones(3)[:, None]
    @pytest.mark.parametrize("again", range(2))
    def test_sound(marked, again):
        assert (marked - jnp.ones(3)).dtype == "float64"
"""
CONFTEST = "import os; os.environ['JAX_ENABLE_X64'] = '1'"


@pytest.mark.parametrize(
    ("options", "table", "status", "summary", "findings"),
    [
        ("--broadax", "", 1, "3 failed, 2 passed", 2),
        ("-n 2 --broadax=warn", "", 0, "5 passed", 2),
        (
            "-n 2 --broadax-rules outer --broadax",
            "rules = ['misaligned']",
            1,
            "2 failed, 3 passed",
            1,
        ),
        ("-n 2 --broadax", "ignore = ['*.py::normalized']", 1, "2 failed, 3 passed", 1),
        ("", "rules = ['outer']", 0, "5 passed", 1),
    ],
)
def test_the_plugin(python, tmp_path, options, table, status, summary, findings):
    (tmp_path / "pyproject.toml").write_text(f"[tool.broadax]\n{table}")
    arguments = f"-m pytest --broadax-json f.json {options} test_it.py"
    result = python(arguments, test_it=TESTS, conftest=CONFTEST)
    assert result.returncode == status
    for phrase in (f"{summary} in", f"broadax: {findings} finding", "test_it.py:2: outer"):
        assert phrase in result.stdout
    assert ("test_it.py:9: misaligned" in result.stdout) == (findings == 2)
    assert "(3, 1) is from test_it.py:5: loss(" in result.stdout
    written = json.loads((tmp_path / "f.json").read_text())
    assert [finding["lineno"] for finding in written["findings"]] == [2, 9][:findings]
    assert 20 < written["operations"] < 50
    assert f"{written['operations']} operations read" in result.stdout


def test_without_the_flag_the_plugin_imports_nothing(python):
    test = """
        import sys
        def test():
            assert "pytest_broadax" in sys.modules
            assert not {"jax", "broadax"} & set(sys.modules)
    """
    assert python("-m pytest", test_it=test).returncode == 0
    assert "--broadax-rules" in python("-m pytest --help").stdout
    assert "unknown rule" in python("-m pytest --broadax-rules inner").stderr


ACCIDENT = """
    import jax.numpy as jnp, pytest
    {mark}
    def test():
        jnp.ones((3, 1)) - jnp.ones(3)
        {end}
"""


@pytest.mark.parametrize(
    ("options", "mark", "end", "summary"),
    [
        ("--reruns 1", "", "", "1 failed"),
        ("", "@pytest.mark.xfail", "", "1 failed"),
        ("", "@pytest.mark.xfail", "assert False", "1 xfailed"),
        ("", "", "pytest.skip()", "1 skipped"),
    ],
)
def test_no_finding_passes_the_gate(python, options, mark, end, summary):
    result = python(f"-m pytest --broadax {options}", test_it=ACCIDENT.format(mark=mark, end=end))
    assert result.returncode == 1
    assert summary in result.stdout


def test_a_json_file_outside_the_project_leaves_it_its_settings(python, tmp_path, tmp_path_factory):
    (tmp_path / "pytest.ini").write_text("[pytest]\npython_files = check_*.py")
    (outside := tmp_path_factory.mktemp("outside") / "f.json").touch()
    arguments = f"-m pytest --broadax-json {outside} {tmp_path}"
    assert "1 passed" in python(arguments, check_it=ACCIDENT.format(mark="", end="")).stdout
    assert len(json.loads(outside.read_text())["findings"]) == 1
