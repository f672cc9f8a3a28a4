"""`python -m benchmarks.accelerator`, at a small size."""

import re

import jax
import jax.numpy as jnp
import pytest

from benchmarks import accelerator

pytestmark = pytest.mark.usefixtures("default_promotion")
SMALL = "--shrink", "64", "--only"


def table(capsys):
    lines = capsys.readouterr().out.splitlines()
    rows = [[cell.strip() for cell in x.split("|")[1:-1]] for x in lines if x.startswith("|")]
    assert {len(row) for row in rows} == {6}
    return {way: cells for _, way, *cells in rows[2:]}


@pytest.mark.slow
@pytest.mark.parametrize("name", accelerator.PROBLEMS)
def test_a_problem_is_checked_and_timed(name, capsys):
    assert accelerator.main([*SMALL, name]) == 0
    rows = table(capsys)
    ours = [cells for way, cells in rows.items() if re.match("`(fast|precise|broadcast_to)", way)]
    assert {verdict for *_, verdict in ours} == {"ok"}
    assert "stock JAX" in rows
    assert all(float(error) < 0.1 for *_, error, _ in rows.values())


def with_ways(monkeypatch, rivals, ours):
    problem = accelerator.Problem("sums", (jnp.ones(9),), rivals, ours, 9.0)
    monkeypatch.setitem(accelerator.PROBLEMS, "bias", lambda shrink: problem)


def test_a_wrong_value_fails_the_run(monkeypatch, capsys):
    ours = {"off": lambda x: x.sum() * 1.01, "NaN": lambda x: x.sum() * jnp.nan, "right": jnp.sum}
    with_ways(monkeypatch, {"rival": jnp.sum}, ours)
    assert accelerator.main([*SMALL, "bias"]) == 1
    assert [cells[-1] for cells in table(capsys).values()] == ["", "**WRONG**", "**WRONG**", "ok"]


def test_a_way_that_does_not_fit_leaves_the_others(monkeypatch, capsys):
    def too_large(x):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    with_ways(monkeypatch, {"rival": too_large}, {"ours": jnp.sum})
    assert accelerator.main([*SMALL, "bias"]) == 0
    rows = table(capsys)
    assert (rows["rival"][0], rows["ours"][-1]) == ("out of memory", "ok")


def test_no_problem_starts_after_the_time_is_up(capsys):
    accelerator.main(["--minutes", "0", *SMALL, "head"])
    assert table(capsys) == {"": ["out of time", "", "", ""]}
