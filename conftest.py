"""Settings for the tests and the docstring examples: JAX at its strictest, on four CPU devices."""

import chips  # noqa: F401  (before JAX, so that an installed libtpu stays off the network)

# isort: split
import random
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import broadax as bx

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_default_matmul_precision", "highest")

SAMPLE = 2
SLOW_FOLDERS = {"arrays", "audit", "measuring", "precision", "tiling", "views"}
"""Their tests compile a program or more for each case, as each example does. The
quickstart is never left out, since it is what a new user runs first."""


def pytest_addoption(parser):
    parser.addoption(
        "--all",
        action="store_true",
        help=f"run every case of the slow tests, not {SAMPLE} of each, and more random examples",
    )


def pytest_configure(config):
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=50 if config.getoption("all") else 10,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Each slow test runs on a fixed sample of its cases, unless tests are chosen by name."""
    if config.getoption("all") or config.getoption("keyword") or "::" in "".join(config.args):
        return
    cases = defaultdict(list)
    for item in items:
        example = item.name.startswith("test_example[") and "quickstart" not in item.name
        if example or item.path.parent.name in SLOW_FOLDERS:
            cases[item.nodeid.partition("[")[0]].append(item)
    spare = set()
    for group in cases.values():
        spare.update(random.Random(0).sample(group, max(len(group) - SAMPLE, 0)))
    config.hook.pytest_deselected(items=list(spare))
    items[:] = [item for item in items if item not in spare]


@pytest.fixture(autouse=True)
def _doctest_setup(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(bx=bx, jax=jax, jnp=jnp, np=np)
        request.getfixturevalue("default_promotion")


@pytest.fixture
def default_promotion():
    """JAX's default rules, for tests of programs as users write them."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def upgraded():
    """JAX's next `checkpoint` and custom derivatives, as far as this version has them."""
    flags = {"jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"} & set(jax.config.values)
    before = {flag: jax.config.values[flag] for flag in flags}
    for flag in flags:
        jax.config.update(flag, True)
    yield
    for flag, value in before.items():
        jax.config.update(flag, value)
