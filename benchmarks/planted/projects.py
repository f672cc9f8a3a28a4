"""The projects, and where their tests are. None of their code is kept here."""

import subprocess
import sys
import tarfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SHIPPED = {
    "distrax": ["."],
    "dynamax": ["."],
    "jraph": ["_src"],
    "optax": ["assignment", "losses", "perturbations", "projections", "tree_utils"],
    "rlax": ["."],
}
"""Folders of the installed package."""

_NUMPYRO = "constraints diagnostics distributions* flows handlers nn transforms"
IN_SOURCES = {
    "blackjax": ["tests"],
    "diffrax": ["test"],
    "flax": ["tests/linen"],
    "gpjax": ["tests"],
    "numpyro": [f"test/test_{name}.py" for name in _NUMPYRO.split()],  # the others download data
    "tinygp": ["tests"],
}
"""Patterns in the source distribution. These tests too run against the installed package."""

TESTED_RELEASES = {"diffrax": "0.4.1"}
"""For a project whose newer source distributions have no tests."""
PROJECTS = sorted(SHIPPED | IN_SOURCES)


def package_of(name):
    return Path(find_spec(name).origin).parent


def tests_of(name, folder):
    """Downloads them into `folder`, if they are not installed."""
    if name in SHIPPED:
        return [package_of(name) / path for path in SHIPPED[name]]
    release = TESTED_RELEASES.get(name) or version(name)
    source = folder / f"{name}-{release}"
    if not source.exists():
        options = "--quiet", "--no-deps", "--no-binary", name, "--dest", folder
        command = sys.executable, "-m", "pip", "download", *options, f"{name}=={release}"
        subprocess.run(command, check=True)
        with tarfile.open(f"{source}.tar.gz") as archive:
            tests = [member for member in archive if member.name.startswith(f"{source.name}/test")]
            archive.extractall(folder, tests, filter="data")
    return [path for pattern in IN_SOURCES[name] for path in sorted(source.glob(pattern))]
