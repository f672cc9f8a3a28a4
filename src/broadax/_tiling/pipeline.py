"""The compiler's stages in order, from a traced program to loops, for any platform and mesh."""

from collections.abc import Callable, Collection
from typing import Any

from jax.extend import core

from .._jaxpr.graph import top_of
from .analysis.precheck import precheck
from .analysis.ties import ties_in
from .emit.attempts import has_its_attempts
from .emit.device import OnOneDevice, Rule, Run, evaluating, untiled
from .ir import verifier
from .ir.naming import graphs_of
from .mesh.drafts import Drafted, is_draft
from .mesh.shard_maps import OnMesh
from .options import Options, Setting
from .remat.crossings import crossing_ties
from .remat.residuals import control_flow
from .report import log
from .rewrites.constants import equal_masks, ranges_as_iotas
from .rewrites.driver import rewritten
from .rewrites.empties import empty_parts
from .rewrites.expansions import einsums, high_level_functions, solvers
from .rewrites.factors import late_factors, shared_powers
from .rewrites.labels import rows_as_batches
from .rewrites.masks import filled_triangles, triangles_as_masks
from .rewrites.one_hots import one_hots_as_indices
from .rewrites.pieces import loops_as_pieces, results_apart
from .rewrites.products import products_as_matmuls
from .rewrites.random_bits import bits_as_hashes
from .rewrites.rankings import rankings_as_top_k
from .rewrites.repetitions import repetitions_as_broadcasts
from .rewrites.rows import rows_before_matmuls
from .rewrites.scatters import scatters_as_reductions
from .rewrites.slices import costly_slices_before_matmuls, slices_before_matmuls, slices_of_masks
from .rewrites.tidying import calls, dead_code, duplicates, idle_pins
from .rewrites.triangles import triangles
from .rewrites.unrolling import short_loops
from .schedule.candidates import Tiler
from .schedule.choosing import choose
from .schedule.search import Schedule, Search

BEFORE_WRAPPING = (
    einsums,
    empty_parts,
    repetitions_as_broadcasts,
    ranges_as_iotas,
    equal_masks,
    triangles,
    filled_triangles,
    slices_of_masks,
    short_loops,
    costly_slices_before_matmuls,
    rows_before_matmuls,
    crossing_ties,
    control_flow,
)
"""These come before any derivative is taken, which has to see them. The platform is not known."""
FOR_TILES = (
    bits_as_hashes,
    results_apart,
    triangles_as_masks,
    rankings_as_top_k,
    rows_as_batches,
    scatters_as_reductions,
    slices_before_matmuls,
    shared_powers,
)
"""These come when a run is lowered. If it is not tiled after all, they are forgotten."""
TIDY = duplicates, dead_code


def prepared(flat: Any, setting: Setting) -> Any:
    """A program that is about to be wrapped in runs."""
    return rewritten(flat, BEFORE_WRAPPING, setting)


def lowered(run: Run, wrap: Callable[[Any, Options], Any]) -> Rule:
    setting = run.setting
    run = run._replace(jaxpr=rewritten(run.jaxpr, [high_level_functions], setting))
    # With a log, a run that the precheck has ruled out is still scheduled, for the reasons.
    is_scheduled = run.may_tile or log.is_on()
    is_spread = run.may_tile and setting.devices
    if not (is_spread if is_draft(run.context) else is_scheduled or run.plans_sums):
        return untiled(run, run.jaxpr)
    flat = rewritten(run.jaxpr, [calls], setting)
    flat = rewritten(flat, [idle_pins], setting, [dead_code])
    has_solvers = run.may_tile and precheck(run.jaxpr).has_solvers
    flat = rewritten(flat, [loops_as_pieces] if run.may_tile else [], setting, [dead_code])
    if has_solvers and (opened := rewritten(flat, [solvers], setting)) is not flat:
        return evaluating(wrap(opened, setting.options))
    flat = rewritten(flat, [products_as_matmuls], setting, [dead_code])
    if not is_scheduled:
        return untiled(run, flat)
    single = rewritten(flat, [duplicates], setting, TIDY)
    if (
        run.may_tile
        and (lean := rewritten(single, [one_hots_as_indices], setting, TIDY)) is not single
    ):
        run, flat, single = run._replace(jaxpr=lean), lean, lean
    tileable, fusible = rewritten(single, FOR_TILES, setting, TIDY), run.fusible_inputs()
    drafted = Drafted(run.context, tileable) if is_spread else None
    if drafted and is_draft(run.context):  # which only serves to learn the shardings
        return drafted.lower
    schedule = scheduled(rewritten(tileable, [late_factors], setting, TIDY), setting, fusible)
    if not has_its_attempts(schedule.scope, schedule.steps):
        schedule = scheduled(tileable, setting, fusible)
    emitter = OnMesh(schedule, drafted) if drafted else OnOneDevice(run, schedule)
    log.tell_of_run(schedule.steps, schedule.decisions, emitter.decisions, setting, run.may_tile)
    if run.may_tile and emitter.has_tiles:
        return emitter.lower
    return untiled(run, flat, schedule.decisions)


def scheduled(flat: core.Jaxpr, setting: Setting, fusible: Collection[int] = ()) -> Schedule:
    """All on shapes. Each try stores the values that were in the way of the one before."""
    search = Search(top_of(flat), setting, fusible)
    while True:
        found, regions = search.regions()  # the arrays that need never be stored
        ties = ties_in(found, regions)  # where they meet their own elements
        graphs = graphs_of(found, ties, search.signatures)  # their operations, over named dims
        verifier.check_graphs(graphs)
        tilers = [Tiler(graph, found, search.target, ties[graph.region]) for graph in graphs]
        steps, chosen = choose(search.scope, tilers, bool(setting.devices))  # order, size, price
        if search.accepts(found, chosen):  # against stock JAX too
            schedule = search.schedule(found, steps, chosen)
            verifier.check_steps(search.scope, schedule.steps)
            log.logger.debug("schedule:\n%r", schedule)
            return schedule
