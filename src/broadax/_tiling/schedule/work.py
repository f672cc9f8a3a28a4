"""The cost model: work is counted by kind, and a target prices it.

`costs.py` and `stock.py` count for a platform with a kernel library, and `kernels.py` for others.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

from ..._jaxpr.graph import Op
from ..analysis.random_bits import hash_p

Work: TypeAlias = defaultdict[str, float]
"""How much there is of each kind. An element of 8 bytes counts twice."""


def priced(work: Work, prices: Mapping[str, float]) -> float:
    """Rounded, so that the order of the additions cannot decide between equal candidates."""
    return float(f"{sum(prices.get(kind, 0) * amount for kind, amount in work.items()):.10g}")


def words_of(op: Op) -> float:
    """Threefry's 20 rounds are as much work as several other functions."""
    words = max(1, *(x.dtype.itemsize / 4 for x in (*op.operands, *op.results)))
    return 4 if op.primitive is hash_p else words
