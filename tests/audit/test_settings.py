"""`[tool.broadax]` in `pyproject.toml`."""

import json
import runpy
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import _broadax_gate as gate
import broadax as bx

SOURCE = """\
class Net:
    def apply(self):
        def inner():
            return 4
        return 5
def apply_all():
    return 7
"""


def read(folder, table, rules=None):
    (folder / "pyproject.toml").write_text(f"[tool.broadax]\n{table}")
    return gate.settings([folder], rules)


def test_globs_match_files_folders_and_functions(tmp_path):
    file = tmp_path / "src" / "old" / "net.py"
    file.parent.mkdir(parents=True)
    file.write_text(SOURCE)
    everywhere = "src", "src/", "./src/*", "src/**", "**/net.py", "*/o?d/*.py", "src/**/old/net.py"
    ignored = {
        **dict.fromkeys(everywhere, (4, 5, 7)),
        **dict.fromkeys(("net.py", "old", "src/*.py", "sr", "src/old/net.py/more"), ()),
        "src::apply": (4, 5),
        "src::Net": (4, 5),
        "src::Net.apply": (4, 5),
        "src::Net::apply": (4, 5),
        "src::inner": (4,),
        "src::apply_*": (7,),
        "src::Net.inner": (),
        "other::apply": (),
    }
    for entry, lines in ignored.items():
        settings = read(tmp_path, f"ignore = [{entry!r}]")
        findings = [SimpleNamespace(filename=str(file), lineno=line) for line in (4, 5, 7)]
        assert tuple(f.lineno for f in findings if settings.ignores(f)) == lines, entry


def test_no_wildcard_leads_out_of_the_project(tmp_path):
    (tmp_path / "project").mkdir()
    outside = SimpleNamespace(filename=str(tmp_path / "other" / "a.py"), lineno=1)
    assert not read(tmp_path / "project", "ignore = ['**', '*']").ignores(outside)
    assert read(tmp_path / "project", "ignore = ['../other']").ignores(outside)


def test_the_nearest_file_counts_and_a_flag_wins(tmp_path):
    inner = tmp_path / "a" / "b"
    inner.mkdir(parents=True)
    assert read(tmp_path, "rules = ['ambiguous']", ["outer"]).rules == ["outer"]
    assert gate.settings([inner / "train.py"], None).rules == ["ambiguous"]
    (inner.parent / "pyproject.toml").write_text("[project]")
    assert gate.settings([inner, tmp_path], None).rules is None


@pytest.mark.parametrize(
    ("table", "phrase"),
    [
        ("ignores = []", "unknown key 'ignores'"),
        ("rules = ['outer', 'inner']", "unknown rule 'inner'"),
        ("rules = 'outer'", "rules must be a list of strings"),
        ("ignore = [3]", "ignore must be a list of strings"),
        ("ignore = ['']", "'' in ignore"),
        ("ignore = ['/src']", "'/src' in ignore"),
        ("ignore = ['a.py::']", "'a.py::' in ignore"),
        ("ignore = ['train.py:old']", "'train.py:old' in ignore"),
        ("ignore = ['train.py::old()']", "in ignore"),
        ("ignore = ['src\\old.py']", "in ignore"),
        ("rules = []", "nothing would be checked"),
        ("[tool.Broadax]", r"\[tool.Broadax\] is not read"),
        ("[tools.broadax]", r"\[tools.broadax\] is not read"),
        ("[broadax]", r"\[broadax\] is not read"),
        ("rules = [", "pyproject.toml: Invalid"),
    ],
)
def test_a_bad_table_names_its_fault_even_beside_a_flag(tmp_path, table, phrase):
    with pytest.raises(gate.UsageError, match=phrase):
        read(tmp_path, table, ["outer"])


@pytest.mark.usefixtures("default_promotion")
def test_watch_and_audit_read_no_file_and_symbolic_sizes_become_strings(tmp_path, monkeypatch):
    read(tmp_path, "rules = ['ambiguous']")
    monkeypatch.chdir(tmp_path)
    arrays = jnp.ones((4, 1)), jnp.ones(4)
    with bx.watch("record") as report:
        jnp.subtract(*arrays)
    assert len(report.findings) == 1
    specs = jax.export.symbolic_args_specs(arrays, ("n, 1", "n"))
    (finding,) = bx.audit(jnp.subtract, *specs).findings
    assert json.loads(gate.entry_of(finding))["operand_shapes"] == [["n", 1], ["n"]]


def test_a_file_may_have_a_byte_order_mark(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.broadax]\r\nrules = ['outer']", "utf-8-sig")
    assert gate.settings([tmp_path], None).rules == ["outer"]


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize(
    ("comment", "phrase"),
    [
        ("broadax: ignore(misaligned)", ""),
        ("broadax: ignore=misaligned", ""),
        ("broadax: ignore misaligned since it is meant", ""),
        ("broadax: ignore: misaligned, collapsed", ""),
        ("broadax: ignore[outr]", "unknown rule 'outr'"),
        ("broadax: ignore (outr)", "unknown rule 'outr'"),
        ("broadax: ignored", "neither `ignore` nor"),
        ("Broadax: ignore", None),
        ("broadax:IGNORE[Outer]", None),
        ("broadax: ignore(outer)", None),
        ("broadax: ignore (it is meant)", None),
    ],
)
def test_a_comment_as_people_type_it(tmp_path, comment, phrase):
    """`phrase` is in the finding's message, or `None` if there is no finding."""
    (file := tmp_path / "code.py").write_text(f"fn = lambda a, b: a - b  # {comment}\n")
    findings = bx.audit(runpy.run_path(str(file))["fn"], jnp.ones((4, 1)), jnp.ones(4)).findings
    assert [phrase in finding.message for finding in findings] == [True] * (phrase is not None)
