"""Promises about the package as a whole."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import broadax as bx
from tests.oracles import CPU_ONLY

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "src" / "broadax").rglob("*.py"))
LAYERS = [
    "_compat",
    "_internals",
    "_hlo",
    "_drawing",
    "_integers",
    "_cpu",
    "_arrays",
    "_views",
    "_jaxpr",
    "_tiling",
    "_precision",
    "_measuring",
    "_audit",
]
TILING = ROOT / "src" / "broadax" / "_tiling"
STAGES = [
    "markers",
    "targets",
    "options",
    "analysis",
    "ir",
    "report",
    "remat",
    "rewrites",
    "tiles",
    "reducers",
    "masks",
    "schedule",
    "emit",
    "mesh",
    "pipeline",
    "frontend",
]


def test_the_reference_lists_exactly_the_public_names():
    documented = re.findall(r"^::: broadax\.(\w+)$", (ROOT / "docs/reference.md").read_text(), re.M)
    assert sorted(documented) == sorted(bx.__all__)
    assert {name for name in vars(bx) if not name.startswith("_")} == set(bx.__all__)


def test_imports_point_down():
    for path in SOURCES:
        folders = path.relative_to(ROOT / "src" / "broadax").parts[:-1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(folders) + 1 > 1:
                assert LAYERS.index(node.module.split(".")[0]) < LAYERS.index(folders[0]), path


def test_imports_point_down_inside_the_compiler():
    assert len(list(TILING.glob("*.py"))) <= 8
    for path in set(TILING.rglob("*.py")) - {TILING / "__init__.py"}:
        parts = path.relative_to(TILING).with_suffix("").parts
        lower = STAGES[: STAGES.index(parts[0])]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                names = [node.module] if node.module else [alias.name for alias in node.names]
                assert all(name.split(".")[0] in lower for name in names), (path, names)


def test_only_public_jax_is_used():
    assert [path for path in SOURCES if "jax._src" in path.read_text()] == []


IMPORT = """
import sys, jax
before = dict(jax.config.values)
import broadax
assert jax.config.values == before
assert not {"torch", "flax"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # which JAX refuses once a backend has started
print(jax.device_count())
"""


def test_importing_changes_no_setting_and_starts_no_backend():
    assert subprocess.check_output([sys.executable, "-c", IMPORT], env=CPU_ONLY).strip() == b"3"
