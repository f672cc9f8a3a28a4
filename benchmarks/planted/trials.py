"""Running one project's tests: each as it is, and then with a few bugs planted, one at a time."""

import functools
import json
import random
import re
import signal
import time
import zlib
from collections import defaultdict
from contextlib import ExitStack
from math import prod

import jax
import pytest
from jax.extend import core

import broadax as bx
from broadax._audit.rules import LOW_PRECISION_SUM, RULES
from broadax._jaxpr import locations
from broadax._jaxpr.tap import tapped

from . import mutations
from .mutations import ADDED, COLUMN, KEEPDIMS, NEW_AXIS, Site

HALVES = "tuning", "held-out"
SECONDS = 10
"""A test that takes longer is left out."""
MAX_TRIES = 12
"""In how many tests one site is tried."""
_OWN_SHAPES = "dot_general", "conv_general_dilated", "gather", "concatenate", "pad"
"""These grow without broadcasting, as a layer does that takes a column for a batch."""


def half_of(*name):
    return HALVES[zlib.crc32(repr(name).encode()) >> 8 & 1]


def name_of(item):
    return f"{item.path.name}::{item.nodeid.partition('::')[2]}"


@functools.cache
def function_of(item):
    """The file and the name of the function that is written there, which all its cases share."""
    defined = re.findall(r"def (test\w*)", item.path.read_text())
    return item.path.name, max(filter(item.name.startswith, defined), key=len, default=item.name)


def _size(arrays):
    sizes = (prod(getattr(array, "shape", ())) for array in arrays)
    return max((size for size in sizes if type(size) is int), default=0)


class _Sizes:
    """The oracle, which knows no rule: the most elements that each line has made in one array."""

    def __init__(self):
        self.most, self.grown = defaultdict(int), defaultdict(int)
        """The second counts only broadcasts that are larger than every operand."""

    def note(self, site, primitive, params, operands, results):
        if site and site[0].co_filename != mutations.__file__:
            line, size = locations.file_and_line(site), _size(results)
            self.most[line] = max(self.most[line], size)
            is_other = primitive.name in _OWN_SHAPES or any(core.jaxprs_in_params(params))
            if size > _size(operands) > 1 and not is_other:
                self.grown[line] = max(self.grown[line], size)

    def inside(self, params, outer):
        for jaxpr in core.jaxprs_in_params(params):
            for eqn in jaxpr.eqns:
                site = locations.call_site(eqn.source_info.traceback) or outer
                types = ([x.aval for x in xs] for xs in (eqn.invars, eqn.outvars))
                self.note(site, eqn.primitive, eqn.params, *types)
                self.inside(eqn.params, site)

    def hear(self, event):
        self.inside(event.params, event.call_site)
        return functools.partial(
            self.note, event.call_site, event.primitive, event.params, event.operands
        )

    def follow(self, value):
        return lambda new: None


class Run:
    """One run of one test."""

    def __init__(self):
        self.error, self.crashes, self.oracle = None, [], _Sizes()
        self.default, self.every = {}, {}

    def verdict(self, sound, site):
        """The line where the planted bug shows, or `None` if it is harmless or raises by itself.

        It shows as a broadcast whose result has gained an axis, of a length of the changed value.
        A dropped axis can also leave all sizes as they were, and make the test's values wrong.
        """
        if self.error and not isinstance(self.error, AssertionError):
            return None
        lengths = mutations.reached.get(site)
        for line, size in self.oracle.grown.items():
            before = sound.oracle.most.get(line, 0)
            if size > before > 1 and (size / before in lengths or not lengths):
                return line
        wrong_values = "Mismatched elements" in str(self.error)
        return site[1:3] if wrong_values and site.kind in (KEEPDIMS, NEW_AXIS) else None


def _too_slow(*_):
    pytest.fail("too slow")


class Trials:
    """A pytest plugin. It writes a line of JSON for each sound test, and for each bug."""

    def __init__(self, half, seconds, bugs, output, earlier=None):
        self.half, self.seconds, self.bugs, self.output = half, seconds, bugs, output
        self.earlier = earlier
        """The entries of an earlier run, to try the same tests and bugs again."""
        self.running, self.tried = Run(), defaultdict(int)

    def pytest_runtest_makereport(self, call):
        if call.excinfo:
            self.running.error = self.running.error or call.excinfo.value

    def pytest_warning_recorded(self, warning_message):
        if "could not audit" in str(warning_message.message):
            self.running.crashes.append(str(warning_message.message))

    def run(self, item, site, rival=False):
        """Under the watches, or else with JAX's own check."""
        self.running = run = Run()
        mutations.planted[:] = filter(None, [site])
        reports = []
        with ExitStack() as stack:
            if site and site.filename != str(item.path):  # jitted code was traced without the bug
                jax.clear_caches()
                stack.callback(jax.clear_caches)
            if rival:
                stack.enter_context(jax.numpy_rank_promotion("raise"))
            else:
                stack.enter_context(tapped(run.oracle))
                for rules in (None, {*RULES} - {LOW_PRECISION_SUM}):
                    reports.append(stack.enter_context(bx.watch("record", rules=rules)))
            signal.alarm(SECONDS * (2 if site else 1))
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            signal.alarm(0)
        for findings, report in zip((run.default, run.every), reports, strict=False):
            for f in report.findings:
                findings[f"{f.rule} {f.filename}:{f.lineno}"] = (
                    f.operation,
                    f.operand_shapes,
                    f.library,
                )
        return run

    def write(self, item, run, **more):
        error = self.run(item, more.get("site"), rival=True).error
        refused = "jax_numpy_rank_promotion" in str(error)
        entry = {"test": name_of(item), "crashes": run.crashes, "refused": refused, **more}
        print(json.dumps(entry, default=str), file=self.output, flush=True)

    def sites(self, item):
        """Those that have been tried least, of different kinds, and the rarer kinds first."""
        if self.earlier is not None:
            return [
                Site(*e["site"]) for e in self.earlier if "site" in e and e["test"] == name_of(item)
            ]
        sites = [site for site in mutations.reached if self.tried[site] < MAX_TRIES]
        random.Random(name_of(item)).shuffle(sites)
        chosen = []
        while sites and len(chosen) < self.bugs:
            site = min(
                sites,
                key=lambda s: (
                    self.tried[s],
                    s.kind in [c.kind for c in chosen],
                    s.kind in (COLUMN, ADDED),
                ),
            )
            sites.remove(site)
            self.tried[site] += 1
            chosen.append(site)
        return chosen

    def try_test(self, item):
        mutations.reached.clear()
        sound = self.run(item, None)
        if sound.error or not sound.oracle.most:
            return
        self.write(item, sound, default=sound.default, every=sound.every)
        for site in self.sites(item):
            run = self.run(item, site)
            if line := run.verdict(sound, site):
                default, every = (
                    {key: finding for key, finding in new.items() if key not in old}
                    for new, old in ((run.default, sound.default), (run.every, sound.every))
                )
                self.write(item, run, site=site, line=line, default=default, every=every)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        """One case of each test function comes before the second of any."""
        signal.signal(signal.SIGALRM, _too_slow)
        items, turns = list(session.items), defaultdict(int)
        random.Random(0).shuffle(items)

        def turn(item):
            turns[function_of(item)] += 1
            return turns[function_of(item)]

        deadline = time.monotonic() + self.seconds
        for item in sorted(items, key=turn):
            ours = half_of(*function_of(item)) == self.half
            if self.earlier is not None:
                ours = any(entry["test"] == name_of(item) for entry in self.earlier)
            if ours and time.monotonic() < deadline:
                self.try_test(item)
        return True
