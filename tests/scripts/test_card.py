"""`python -m chips.card`, on a small problem."""

import jax.numpy as jnp
import pytest

from benchmarks.matmuls import head
from chips import card, problems

pytestmark = pytest.mark.usefixtures("default_promotion")


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setitem(problems.PROBLEMS, "small", problems.of_head(head, (2048,), 8, 50))
    monkeypatch.setattr("sys.argv", ["card", "small"])


def test_each_way_is_timed(capsys):
    assert card.main() == 0
    name, *times, _ = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (name, [float(x.split()[0]) > 0 for x in times]) == ("small", [True] * 4)


def test_a_wrong_value_fails_the_run(monkeypatch):
    monkeypatch.setattr(card.bx, "fast", lambda fn: lambda h, *rest: fn(jnp.flip(h), *rest))
    assert card.main() == 1
