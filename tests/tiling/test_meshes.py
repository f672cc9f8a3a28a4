"""`fast` on four devices: stock JAX's values and shardings, and no more traffic."""

import pickle
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable
from jax.nn import logsumexp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import broadax as bx
from benchmarks.idioms import NO_GRADIENT, PAIRS, bins, sinkhorn
from chips.traffic import collectives_in, traffic
from tests.oracles import AUTO, BF16, CPU_ONLY, EXPLICIT, error, normal, put, quick_jit
from tests.tiling import heads, programs
from tests.tiling.cases import PROGRAMS, assert_same, density, distances, loss_of, tiled
from tests.tiling.test_reducers import REDUCTIONS, with_odd_scores
from tests.tiling.test_transforms import NESTS, TRANSFORMS

MIXED = jax.make_mesh(
    (2, 2), ("a", "b"), (AxisType.Explicit, AxisType.Auto), devices=jax.devices("cpu")
)
MESHES = {"automatic": AUTO, "explicit": EXPLICIT, "mixed": MIXED}
ALL = "a", "b"
X, Y = normal((212, 3), seed=1), normal((188, 3), seed=2)
H, W = normal((4, 131, 32)) / 3, normal((1012, 32), seed=1) / 3
LABELS = np.random.default_rng(0).integers(0, len(W), H.shape[:2], np.int32)
both = partial(jax.value_and_grad, argnums=(0, 1))


@pytest.fixture(params=MESHES)
def mesh(request):
    with jax.set_mesh(MESHES[request.param]):
        yield MESHES[request.param]


def scratch(program):
    return program.memory_analysis().temp_size_in_bytes


def compared(ours, stock, *args, tolerance=2e-5, most=1.1, **options):
    """Both, compiled."""
    ours, stock = (quick_jit(fn, **options).lower(*args).compile() for fn in (ours, stock))
    got, expected = ours(*args), stock(*args)
    assert_same(got, expected, tolerance)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
    assert traffic(ours) <= most * traffic(stock)
    return ours, stock


def head(rows, words):
    """It says how its logits are sharded, as an explicit mesh demands."""

    def loss(h, w, labels):
        typed = [
            part if jax.typeof(h).sharding.mesh.are_all_axes_explicit else None
            for part in (rows, words)
        ]
        sharding = P(typed[0], None, typed[1]) if any(typed) else None
        logits = jnp.einsum("bsf,vf->bsv", h, w.astype(h.dtype), out_sharding=sharding)
        if not sharding:
            logits = constrained(logits, rows, None, words)
        logits = logits.astype(jnp.float32)
        return (logsumexp(logits, -1) - (logits * jax.nn.one_hot(labels, len(w))).sum(-1)).mean()

    return loss


def constrained(x, *parts):
    is_automatic = jax.sharding.get_abstract_mesh().are_all_axes_auto
    return lax.with_sharding_constraint(x, P(*parts)) if is_automatic else x


LAYOUTS = {
    "replicated": (None, None, ()),
    "data-parallel": (ALL, None, ()),
    "FSDP by features": (ALL, None, (None, ALL)),
    "FSDP by words": (ALL, None, (ALL,)),
    "vocabulary": (None, ALL, (ALL,)),
    "two axes": ("a", "b", ("b",)),
    "two axes and FSDP": ("a", "b", ("b", "a")),
}
"""The mesh axes of the logits' rows and words, and those of the weights."""


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["automatic", "explicit"])
def test_a_head(kind, layout):
    mesh, (rows, words, weights) = MESHES[kind], LAYOUTS[layout]
    loss, fast = head(rows, words), partial(bx.fast, max_bytes=2**14)
    with jax.set_mesh(mesh):
        args = put(H, mesh, rows), put(W, mesh, *weights), put(LABELS, mesh, rows)
        for fn in fast(both(loss)), both(fast(loss)):
            ours, stock = compared(fn, both(loss), *args)
            weights_and_total = 2 * W.nbytes
            assert scratch(ours) - weights_and_total < (scratch(stock) - weights_and_total) / 4
            in_loops = [x for x in collectives_in(ours) if x.in_loop]
            assert all(words and x.nbytes <= 2 * LABELS.nbytes for x in in_loops)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["data-parallel", "FSDP by features", "FSDP by words", "two axes"]
)
@pytest.mark.parametrize("loss", heads.HEADS)
def test_a_head_that_says_nothing_of_the_mesh(loss, layout, logged):
    rows, _, weights = LAYOUTS[layout]
    args = put(H, AUTO, rows), put(W, AUTO, *weights), put(LABELS, AUTO, rows)
    compared(bx.fast(both(loss), max_bytes=2**16), both(loss), *args)
    assert logged("tiled")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["automatic", "explicit"])
def test_master_weights_travel_in_16_bits_and_once(kind, logged):
    mesh, loss, fast = MESHES[kind], head(ALL, None), partial(bx.fast, max_bytes=2**14)
    with jax.set_mesh(mesh):
        args = put(H.astype(BF16), mesh, ALL), put(W, mesh, None, ALL), put(LABELS, mesh, ALL)
        for fn in fast(both(loss)), both(fast(loss)):
            ours, _ = compared(fn, both(loss), *args, tolerance=2e-2)
            assert [x.times for x in collectives_in(ours) if x.name == "all-gather"] == [1]
    assert logged("tiled")


@pytest.mark.parametrize("parts", [(None, None), (ALL, None), (None, ALL), ("a", "b")], ids=str)
@pytest.mark.parametrize("name", ["density", "forces", "Chamfer", "Chebyshev", "by vmap"])
def test_point_clouds(mesh, name, parts):
    def fn(x, y):
        return PROGRAMS[name](x, y), jax.grad(loss_of(PROGRAMS[name]), (0, 1))(x, y)

    ours, stock = compared(tiled(fn), fn, put(X, mesh, parts[0]), put(Y, mesh, parts[1]))
    assert scratch(ours) < scratch(stock) / 2


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_kind_of_program(name, logged):
    def fn(x, y):
        return PROGRAMS[name](x, y), jax.grad(loss_of(PROGRAMS[name]), (0, 1))(x, y)

    compared(tiled(fn), fn, put(X[:96], AUTO, "a"), put(Y[:88], AUTO, "b"), tolerance=1e-4)
    assert bool(logged("tiled")) != (name == "median")


@pytest.mark.parametrize("columns", [None, "b"])
@pytest.mark.parametrize("name", ["species", "histogram", "at.max", "pair list", "argsort"])
def test_indexing(name, columns):
    fn = PAIRS[name] if name in NO_GRADIENT else both(loss_of(PAIRS[name]))
    args, whole = (put(X, AUTO, "a"), put(-X, AUTO, columns)), NamedSharding(AUTO, P())
    ours, stock = compared(tiled(fn), fn, *args, tolerance=1e-4, out_shardings=whole)
    assert scratch(ours) <= scratch(stock) / (1 if columns and name == "argsort" else 4)


def test_indexing_on_explicit_axes():
    def loss(x, y, table):
        places = bins(x, y)
        looked_up = table.at[places].get(out_sharding=P(*ALL)) * jnp.exp(-distances(x, y))
        return jnp.sin(jnp.zeros(9).at[places].add(looked_up, out_sharding=P()) / 99).sum()

    with jax.set_mesh(EXPLICIT):
        args = put(X, EXPLICIT, "a"), put(Y, EXPLICIT, "b"), put(Y[:9, 0], EXPLICIT)
        ours, stock = compared(tiled(both(loss)), both(loss), *args, tolerance=1e-4)
    assert scratch(ours) < scratch(stock) / 4


@pytest.mark.slow
def test_a_matrix_that_a_loop_reads(mesh):
    """Each step sends seven vectors. Stock JAX sends three or five, by its version."""
    args, fn = (put(X, mesh, ALL), put(Y, mesh)), both(loss_of(sinkhorn))
    ours, stock = compared(tiled(fn), fn, *args, most=7 / 3)
    assert scratch(ours) < scratch(stock) / 4


def test_an_array_that_only_repeats_another(mesh, logged):
    def fn(x):
        return jnp.tile(x[:, :1], (1, 300)).sum(1)

    compared(tiled(fn), fn, put(X, mesh, "a"))
    assert logged("tiled")


@pytest.mark.slow
def test_a_sharded_batch_has_no_collective_in_a_loop(mesh):
    def loss(clouds, centres):
        return jax.vmap(PROGRAMS["Chamfer"], (0, None))(clouds, centres).mean()

    args = put(normal((12, 53, 3)), mesh, ALL), put(Y, mesh)
    for fn in tiled(both(loss)), both(tiled(loss)):
        ours, stock = compared(fn, both(loss), *args)
        assert scratch(ours) < scratch(stock) / 4
        assert not any(x.in_loop for x in collectives_in(ours))


@pytest.mark.slow
@pytest.mark.parametrize("parts", [("a", "b", None), (None, "a", "b")], ids=["heads", "keys"])
def test_layers_of_attention_that_share_a_mask(parts, logged):
    batch, head, keys = parts

    def loss(x, w):
        mask = jnp.tril(jnp.ones((x.shape[2],) * 2, bool))
        for _ in range(2):
            scores = constrained(jnp.einsum("bhqf,bhkf->bhqk", x @ w, x), batch, head, None, keys)
            x += jax.nn.softmax(jnp.where(mask, scores, -1e9)) @ x
        return (x**2).mean()

    with jax.set_mesh(AUTO):
        args = put(normal((2, 4, 256, 8)) / 3, AUTO, batch, head, keys), put(normal((8, 8)), AUTO)
        ours, stock = compared(bx.fast(both(loss), max_bytes=2**15), both(loss), *args)
    assert scratch(ours) < scratch(stock) / 4


@pytest.mark.parametrize("scores", [lambda q, keys: q[:, None] * keys * 40, with_odd_scores])
@pytest.mark.parametrize("max_bytes", [2**9, 2**12])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_along_a_sharded_axis(name, max_bytes, scores, logged):
    """Its mesh axes are not in the mesh's order."""

    def fn(q, keys):
        return REDUCTIONS[name](constrained(scores(q, keys), None, ("b", "a")))

    q, keys = normal(6), normal(1012, seed=1)
    with jax.set_mesh(AUTO):
        results = jax.jit(bx.fast(fn, max_bytes=max_bytes))(
            put(q, AUTO), put(keys, AUTO, ("b", "a"))
        )
    with jax.disable_jit():
        expected = REDUCTIONS[name](scores(q, keys))
    for got, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        nan_row = [3] if scores is with_odd_scores and got.ndim and got.dtype == np.float32 else []
        got, wanted = (np.delete(x, nan_row, 0) if nan_row else x for x in (got, wanted))
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)
    assert logged("tiled") or name in ("logsumexp of all", "argmax")


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.optimised
def test_an_element_still_cancels_its_maximum(mesh, axis, logged):
    def loss(x, y):
        return logsumexp(-distances(x, y + 5) / 1e-9, axis).mean()

    with jax.disable_jit():
        expected = jax.grad(loss)(put(X, mesh), put(Y, mesh))
    for fn in tiled(jax.grad(loss)), jax.grad(tiled(loss)):
        assert error(jax.jit(fn)(put(X, mesh, "a"), put(Y, mesh, "b")), expected) < 1e-5
    assert logged("tiled")


@pytest.mark.parametrize("seed", range(15, 31))
def test_random_programs_with_random_shardings(seed):
    with jax.enable_x64():
        fn, arrays = programs.program(seed), programs.arguments(seed, even=True)
        args = [put(x, AUTO, *spec) for x, spec in zip(arrays, programs.specs(seed), strict=True)]

        def with_gradient(*args):
            return fn(*args), jax.grad(programs.loss_of(fn), range(len(args)))(*args)

        fast = bx.fast(with_gradient, max_bytes=[64, 300, 600, 1500][seed % 4])
        # What a loop computes again, it also reshards again.
        most = 1.5 if "scan" in str(jax.make_jaxpr(fn)(*args)) else 1.1
        compared(fast, with_gradient, *args, tolerance=1e-7, most=most)


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("manual", ALL)
def test_a_shard_map_over_one_axis(mesh, manual, check_vma):
    (other,) = set(ALL) - {manual}
    loss = jax.shard_map(
        lambda x, y: lax.psum(density(x, y), manual),
        in_specs=(P(manual), P()),
        out_specs=P(),
        axis_names={manual},
        check_vma=check_vma,
    )
    args = put(X, mesh, manual), put(Y, mesh, other)
    for fn in tiled(both(loss)), both(tiled(loss)):
        ours, stock = compared(fn, both(loss), *args, most=1.5)
        assert scratch(ours) < scratch(stock) / 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scan", "map", "cond", "vmap", "checkpoint"])
def test_inside_and_outside_control_flow(mesh, name, logged):
    nest, args = NESTS[name], (put(X, mesh, ALL), put(Y, mesh))
    stock = jax.value_and_grad(nest(density))
    for fn in tiled(stock), jax.value_and_grad(nest(tiled(density))):
        ours, theirs = compared(fn, stock, *args)
        assert scratch(ours) < scratch(theirs) / 2
    assert logged("tiled")


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_a_transform(mesh, name, logged):
    transform, args = TRANSFORMS[name], (put(X, mesh), put(Y, mesh, ALL))
    assert_same(jax.jit(transform(tiled(density)))(*args), jax.jit(transform(density))(*args))
    assert logged("tiled")


@pytest.mark.parametrize("kind", MESHES)
def test_without_jit_or_a_current_mesh(kind, logged):
    x, y = put(X, MESHES[kind], ALL), put(Y, MESHES[kind])
    assert_same(tiled(lambda x, y: distances(x, y).min(0))(x, y), distances(X, Y).min(0))
    assert logged("tiled")


def spread(y):
    return constrained(jnp.vstack([y + i for i in range(9)]), ALL)


LEFT_ALONE = {
    "that `sort` at test_meshes.py": (lambda x, y: jnp.sort(distances(x, y), 0)[len(x) // 2], X),
    "that `reduce_prod` at": (lambda x, y: (1 + distances(x, y) / 999).prod(0), X),
    "which tiles would gather": (
        lambda x, y: logsumexp(constrained(x @ spread(y).T, ALL), 1),
        X[:8],
    ),
    "too small on each device": (density, X[:4]),
    "cannot have padded": (
        lambda x, y: lax.top_k(constrained(distances(y, x[1:]), None, ALL), 3),
        X,
    ),
}


@pytest.mark.parametrize("reason", LEFT_ALONE)
def test_what_is_left_alone_says_why(reason):
    fn, x = LEFT_ALONE[reason]
    with jax.set_mesh(AUTO):
        args = put(x, AUTO, ALL), put(Y, AUTO)
        ours, stock = compared(tiled(fn), fn, *args, most=1)
        plan = bx.plan(tiled(fn), *args)
    assert any(reason in x.reason for x in plan.arrays)
    assert plan.scratch == plan.stock_scratch == scratch(ours) == scratch(stock)


@pytest.mark.slow
def test_shifted_logits_whose_operand_is_sharded_by_position():
    def loss(h, w, labels):
        logits = jnp.einsum("bsf,vf->bsv", h, w, out_sharding=P("a"))
        return heads.cross_entropy(logits[:, :-1], labels[:, 1:]).mean()

    with jax.set_mesh(EXPLICIT):
        args = put(H[:, 1:], EXPLICIT, *ALL), put(W, EXPLICIT), put(LABELS[:, 1:], EXPLICIT, "a")
        compared(bx.fast(both(loss), max_bytes=2**14), both(loss), *args)


@pytest.mark.slow
def test_a_part_with_automatic_axes(logged):
    loss = jax.sharding.auto_axes(heads.plain, out_sharding=P())
    with jax.set_mesh(EXPLICIT):
        args = put(H, EXPLICIT, "a"), put(W, EXPLICIT, "b"), put(LABELS, EXPLICIT, "a")
        compared(both(bx.fast(loss, max_bytes=2**14)), both(loss), *args)
    assert logged("tiled")


def test_a_reduced_type_is_left_alone():
    def fn(*args):
        return jax.reshard(jax.grad(heads.plain, 1)(*args), P())

    with jax.set_mesh(EXPLICIT):
        args = put(H, EXPLICIT, "a"), put(W, EXPLICIT, reduced={"a"}), put(LABELS, EXPLICIT, "a")
        compared(tiled(fn), fn, *args, most=1)
        assert any("unreduced" in x.reason for x in bx.plan(tiled(fn), *args).arrays)


@pytest.mark.slow
def test_a_plan_is_for_each_device(mesh):
    x, y = (
        jax.ShapeDtypeStruct((40_000, 3), jnp.float32, sharding=NamedSharding(mesh, P(name)))
        for name in ALL
    )
    plan = bx.plan(jax.grad(density), x, y)
    assert plan == bx.plan(jax.grad(density), x, y)
    assert plan.arrays[0].shape == (40_000, 40_000, 3)
    assert max(plan.arrays[0].tile) <= 20_000
    assert plan.scratch < 2**26 < 2**30 < plan.stock_scratch < 40_000**2 * 3 * 4


@pytest.mark.slow
@pytest.mark.parametrize("platforms", [["cpu"], ["cpu", "cuda", "tpu"]], ids=str)
def test_export(mesh, platforms, logged):
    args = put(X, mesh, ALL), put(Y, mesh)
    fn = jax.jit(
        tiled(both(density)), out_shardings=(P(), (P(ALL[: 1 + (mesh is not MIXED)]), P()))
    )
    exported = jax.export.export(fn, platforms=platforms)(*args)
    assert_same(jax.export.deserialize(exported.serialize()).call(*args), both(density)(*args))
    assert logged("tiled")


def test_an_executable_is_serialised(logged):
    args = put(X, AUTO, ALL), put(Y, AUTO)
    program = jax.jit(tiled(density)).lower(*args).compile()
    stored = pickle.dumps(serialize_executable.serialize(program))
    loaded = serialize_executable.deserialize_and_load(*pickle.loads(stored))
    assert_same(loaded(*args), density(X, Y))
    assert logged("tiled")


def test_programs_that_differ_in_a_number_are_compiled_in_any_order(logged):
    args = put(X, AUTO, ALL), put(Y, AUTO)
    functions = [lambda x, y, c=c: (distances(x, y) * c).sum(1) for c in (2, 3, 2)]
    lowered = [jax.jit(tiled(fn)).lower(*args) for fn in functions]
    for fn, each in zip(functions, lowered, strict=True):
        assert_same(each.compile()(*args), fn(X, Y))
    assert len(logged("tiled")) == 3


CACHED = """
import sys, jax
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
import broadax as bx
from tests.oracles import AUTO, normal, put
from tests.tiling.cases import density

args, events = (put(normal((212, 3)), AUTO, "a"), put(normal((188, 3)), AUTO)), []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
for max_bytes in map(int, sys.argv[2:]):
    fn = bx.fast(jax.grad(density), max_bytes=max_bytes)
    events.clear()
    program = jax.jit(fn).lower(*args).compile()
    hit = "/jax/compilation_cache/cache_hits" in events
    print(hit, program.memory_analysis().temp_size_in_bytes, bx.plan(fn, *args).arrays[0].tiled)
"""


@pytest.mark.slow
def test_another_process_finds_it_in_the_compilation_cache(tmp_path):
    def run(*bounds):
        command = sys.executable, "-c", CACHED, tmp_path, *bounds
        lines = subprocess.check_output(command, env=CPU_ONLY, text=True).splitlines()
        return [line.split() for line in lines]

    (first,), (other, again) = run("4096"), run("16384", "4096")
    assert [first[0], other[0], again[0]] == ["False", "False", "True"]
    assert first[1] == again[1] != other[1]
    assert first[2] == again[2] == "True"
