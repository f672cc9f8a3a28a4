"""The table of rules, which `audit` and `watch` share."""

from collections.abc import Collection

from ..._integers.arguments import chosen_names
from . import ambiguous, collapsed, low_precision_sum, misaligned, outer

LOW_PRECISION_SUM = "low-precision-sum"
RULES = {
    "outer": outer.find,
    "misaligned": misaligned.find,
    "ambiguous": ambiguous.find,
    "collapsed": collapsed.find,
    LOW_PRECISION_SUM: low_precision_sum.find,
}
"""Where several fire at one operation, the first is reported."""

WATCHED = frozenset({"outer", "misaligned"})
AUDITED = WATCHED | {LOW_PRECISION_SUM}


def checked(rules: Collection[str] | None) -> frozenset[str]:
    return WATCHED if rules is None else chosen_names(rules, RULES, "rule")
