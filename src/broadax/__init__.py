"""Broadcasting for JAX: store no logits or pairs, catch accidents, sum gradients in float32."""

import sys as _sys

__version__ = "0.6.0"

# `python -m broadax` imports this first, and must leave the import of JAX to its script.
if _sys.argv[:1] != ["-m"] or _sys.orig_argv[-len(_sys.argv)] not in ("broadax", "-mbroadax"):
    from ._arrays.broadcast import (
        broadcast_arrays,
        broadcast_left,
        broadcast_like,
        broadcast_to,
        elementwise,
        expand,
    )
    from ._arrays.sums import sum_like, sum_to_shape
    from ._audit.audit import audit
    from ._audit.report import Finding, Report
    from ._audit.watch import strict, watch
    from ._integers.errors import BroadcastError, BroadcastWarning
    from ._integers.explanation import Explanation, explain
    from ._integers.layout import Layout
    from ._integers.shapes import (
        align_shapes,
        broadcast_axes,
        broadcast_shapes,
        broadcast_strides,
        can_broadcast,
        can_broadcast_to,
        contiguous_strides,
    )
    from ._measuring.measure import measure
    from ._measuring.measurement import Measurement
    from ._precision.precise import precise
    from ._tiling.frontend.fast import fast
    from ._tiling.frontend.plan import plan
    from ._tiling.report.summary import Plan
    from ._views.strided import as_strided, fold, sliding_window_view
    from ._views.view import View, broadcast_views, view

__all__ = [
    "BroadcastError",
    "BroadcastWarning",
    "Explanation",
    "Finding",
    "Layout",
    "Measurement",
    "Plan",
    "Report",
    "View",
    "align_shapes",
    "as_strided",
    "audit",
    "broadcast_arrays",
    "broadcast_axes",
    "broadcast_left",
    "broadcast_like",
    "broadcast_shapes",
    "broadcast_strides",
    "broadcast_to",
    "broadcast_views",
    "can_broadcast",
    "can_broadcast_to",
    "contiguous_strides",
    "elementwise",
    "expand",
    "explain",
    "fast",
    "fold",
    "measure",
    "plan",
    "precise",
    "sliding_window_view",
    "strict",
    "sum_like",
    "sum_to_shape",
    "view",
    "watch",
]
