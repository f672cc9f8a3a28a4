"""Plants broadcasting bugs in other projects' code and tests, and counts those the audit finds.

It needs the `planted` extra. Develop rules against `--half tuning`, and run the other half last.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import jax
import jax.lib
import pytest

from . import mutations
from .projects import PROJECTS, package_of, tests_of
from .trials import HALVES, Trials


def entries_in(path):
    return list(map(json.loads, path.read_text().splitlines()))


def try_project(name, options):
    folder = options.folder
    if options.own:
        shutil.copytree(package_of(name), folder / "own" / name / name, dirs_exist_ok=True)
        sys.path.insert(0, str(folder / "own" / name))
    tests = tests_of(name, folder)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # The tests of diffrax and jraph import these from an older JAX.
    sys.modules["jax.config"], jax.tree_map, jax.lib.xla_bridge = jax.config, jax.tree.map, None
    mutations.instrument([package_of(name), *tests])
    earlier = options.again and entries_in(options.again / f"{name}.jsonl")
    flags = f"-c {os.devnull} --assert=plain --tb=no --continue-on-collection-errors"
    with (options.results / f"{name}.jsonl").open("w") as output, chdir(folder):
        trials = Trials(options.half, options.seconds, options.bugs, output, earlier)
        pytest.main([*flags.split(), "-pno:cacheprovider", *map(str, tests)], plugins=[trials])


def show(title, groups):
    print(f"\n| {title} | Count | Default rules | All rules | Rank promotion refused |")
    print("|---" * 5 + "|")
    for name, entries in (groups | {"All": [e for each in groups.values() for e in each]}).items():
        counts = (sum(bool(e[key]) for e in entries) for key in ("default", "every", "refused"))
        print("", name, len(entries), *counts, "", sep=" | ")


def summarize(results, names):
    """A bug counts once for each line where it shows, however many tests reach it."""
    entries = {name: entries_in(results / f"{name}.jsonl") for name in names}
    sound = {name: [e for e in each if "site" not in e] for name, each in entries.items()}
    bugs = {
        name: list({str((e["site"], e["line"])): e for e in each if "site" in e}.values())
        for name, each in entries.items()
    }
    every = [bug for each in bugs.values() for bug in each]
    show("Sound tests", sound)
    show("Bugs, by project", bugs)
    show("Bugs, by kind", {k: [b for b in every if b["site"][0] == k] for k in mutations.KINDS})
    crashes = sum(len(e["crashes"]) for each in entries.values() for e in each)
    print(f"\nThe audit failed {crashes} times, on jax {jax.__version__}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    path = lambda text: Path(text).resolve()  # noqa: E731
    parser.add_argument("projects", nargs="*", help=f"some of {', '.join(PROJECTS)}")
    parser.add_argument("--half", choices=HALVES, default=HALVES[0])
    parser.add_argument("--seconds", type=int, default=300, help="for each project")
    parser.add_argument("--bugs", type=int, default=3, help="how many to try in each test")
    parser.add_argument("--own", action="store_true", help="run a copy, as its own authors would")
    parser.add_argument("--folder", type=path, default="build/planted", help="for downloads")
    parser.add_argument("--results", type=path, help="a folder (default: FOLDER/HALF)")
    parser.add_argument("--again", type=path, help="try the tests and bugs of these results")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.results = options.results or options.folder / options.half
    for folder in (options.folder, options.results):
        folder.mkdir(parents=True, exist_ok=True)
    if options.worker:
        return try_project(options.worker, options)

    def start(name):
        with (options.results / f"{name}.log").open("w") as log:
            command = sys.executable, "-m", __package__, *sys.argv[1:], "--worker", name
            subprocess.run(command, stdout=log, stderr=log, check=True)

    names = options.projects or PROJECTS
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(start, names))
    summarize(options.results, names)


if __name__ == "__main__":
    main()
