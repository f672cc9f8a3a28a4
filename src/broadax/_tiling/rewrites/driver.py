"""The one driver of all rewrites.

A rewrite says which equations it `matches`, and for one of them *gives* the `Changes` to make.
The few that change a program as a whole, such as `dead_code`, are plain functions of a jaxpr.
"""

import logging
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeAlias

from ..._compat import open_jaxpr
from ..._jaxpr.equations import with_equations
from ..._jaxpr.graph import Op, Scope, top_of
from ..._jaxpr.parameters import Eqn
from ..analysis.precheck import is_large
from ..ir import verifier
from ..options import Setting
from ..report import log

Rewrite: TypeAlias = Callable[[Any, Setting], Any]
"""From a jaxpr to one with the same results. It is the same object if nothing has changed."""
Changes: TypeAlias = dict[Op, list[Eqn]]
"""The equations that take the place of some operations. They make the same variables."""


Matches: TypeAlias = Callable[[Eqn, Setting], bool]
Gives: TypeAlias = Callable[[Op, "Site"], Changes]


class Site(NamedTuple):
    """The program that is being rewritten, and all that the rewrite matches in it."""

    scope: Scope
    matches: Sequence[Op]
    setting: Setting


def large(*kinds: Any, at: int = -1, on: Callable[[Setting], bool] = lambda _: True) -> Matches:
    """These primitives, if the array `at` this place among their operands and results is large."""

    def matches(eqn: Eqn, setting: Setting) -> bool:
        is_wanted = eqn.primitive in kinds and on(setting)
        return is_wanted and is_large((*eqn.invars, *eqn.outvars)[at], setting.least)

    return matches


def rewrite(matches: Matches, together: bool = False) -> Callable[[Gives], Rewrite]:
    """Makes a `Rewrite`. Of two matches that would change one operation, the first does.

    If the matches are decided on `together`, the function is called for the first alone.
    """

    def decorate(gives: Gives) -> Rewrite:
        @wraps(gives)
        def run(jaxpr: Any, setting: Setting) -> Any:
            numbers = [i for i, eqn in enumerate(open_jaxpr(jaxpr).eqns) if matches(eqn, setting)]
            if not numbers:
                return jaxpr
            scope, changes = top_of(jaxpr), Changes()
            site = Site(scope, [scope.ops[i] for i in numbers], setting)
            for op in site.matches[:1] if together else site.matches:
                if op not in changes and changes.keys().isdisjoint(new := gives(op, site)):
                    changes |= new
            return applied(scope, changes) if changes else jaxpr

        return run

    return decorate


def applied(scope: Scope, changes: Changes) -> Any:
    eqns = [eqn for op in scope.ops for eqn in changes.get(op, [op.eqn])]
    return with_equations(scope.body.jaxpr, eqns)


def rewritten(
    jaxpr: Any, rewrites: Sequence[Rewrite], setting: Setting, tidy: Sequence[Rewrite] = ()
) -> Any:
    """`jaxpr` after each of `rewrites` in turn. One that changes it is followed by `tidy`."""
    for each in rewrites:
        if (new := each(jaxpr, setting)) is not jaxpr:
            for step in () if each in tidy else tidy:
                new = step(new, setting)
            verifier.check_rewrite(each.__name__, jaxpr, new)
            if log.logger.isEnabledFor(logging.DEBUG) and str(new) != str(jaxpr):
                log.logger.debug("after %s:\n%s", each.__name__, new)
            jaxpr = new
    return jaxpr
