"""Settings for the tests and the docstring examples: JAX at its strictest, on four CPU devices."""

import chips  # noqa: F401  (before JAX, so that an installed libtpu stays off the network)

# isort: split
import gc
from collections import Counter, defaultdict
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import broadax as bx
from broadax._tiling.ir import verifier
from chips.compilers import GPUS, INSTALLED

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_default_matmul_precision", "highest")
verifier.ENABLED = True

COMPILING = {"arrays", "audit", "chips", "measuring", "precision", "scripts", "tiling", "views"}
"""The folders whose tests compile a program or more for each case."""
SEEDS = 3
"""How many seeds of a test of random programs `--each` takes."""


def pytest_addoption(parser):
    for name, what in {
        "each": "the slow tests too, and enough cases to use each value of each parameter",
        "all": "every case of every test, with the compiler's optimisations on",
    }.items():
        parser.addoption(f"--{name}", action="store_const", dest="cases", const=name, help=what)


def pytest_configure(config):
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples={None: 10, "each": 20, "all": 50}[config.getoption("cases")],
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("seeded")
    # Tracing makes many small objects, and the default collector walks all of JAX's again for them.
    gc.set_threshold(100_000, 20, 20)


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def with_each_value(cases):
    """Few of a test's cases, which between them use each value of each of its parameters."""
    seeds = list(dict.fromkeys(parameters(case).get("seed") for case in cases))[:SEEDS]
    cases = [case for case in cases if parameters(case).get("seed") in seeds]
    values = {case: {(k, repr(v)) for k, v in parameters(case).items()} for case in cases}
    uses, chosen = Counter(), []
    while new := [case for case in cases if not chosen or values[case] - uses.keys()]:
        # Values that are needed again take turns.
        chosen.append(min(new, key=lambda case: sum(uses[value] for value in values[case])))
        uses.update(values[chosen[-1]])
    return chosen


def pytest_collection_modifyitems(config, items):
    """Leaves out cases, as docs/contributing.md says, unless tests are chosen by name."""
    cases = config.getoption("cases")
    if cases == "all" or config.getoption("keyword") or "::" in "".join(config.args):
        return
    takes_slow, tests, kept = cases or config.getoption("markexpr"), defaultdict(list), set()
    for item in items:
        chip = parameters(item).get("chip")
        if chip not in (None, *INSTALLED) or (item.get_closest_marker("slow") and not takes_slow):
            continue
        if item.path.parent.name in COMPILING:
            # Each case is wanted from both compilers, whose chips take turns.
            tests[item.nodeid.partition("[")[0], chip in GPUS].append(item)
        else:
            kept.add(item)
    for test in tests.values():
        takes_each = cases or test[0].get_closest_marker("each")
        kept.update(with_each_value(test) if takes_each else test[:1])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_deselected(items):
    """Under pytest-xdist only the workers collect, and they do not say what they leave out."""
    if items and hasattr(config := getattr(items[0], "config", None), "workeroutput"):
        config.workeroutput.setdefault("deselected", []).extend(item.nodeid for item in items)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if node.gateway.id == "gw0":  # all leave out the same
        names = getattr(node, "workeroutput", {}).get("deselected", [])
        node.config.hook.pytest_deselected(items=[SimpleNamespace(nodeid=x) for x in names])


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """XLA makes the same program, and LLVM, which takes most of the time, does not optimise it."""
    optimised = (
        request.config.getoption("cases") == "all"
        or request.node.get_closest_marker("optimised")
        or "chip" in request.fixturenames
    )
    jax.config.update("jax_disable_most_optimizations", not optimised)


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
