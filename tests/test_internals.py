"""What broadax relies on that JAX keeps private. Each test fails when a release changes it."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.extend import core
from jax.interpreters import ad, mlir

import broadax as bx
from broadax import _internals as internals
from broadax._jaxpr import locations, primitives
from broadax._jaxpr.graph import Program
from tests.oracles import AUTO, CPU_ONLY, put

SOURCES = sorted(Path(bx.__file__).parent.rglob("*.py"))
X = jnp.ones(3)


class Recording(internals.HiddenTrace):
    def __init__(self):
        super().__init__(internals.current_trace())
        self.heard = []

    def stage_value(self, value):
        return self.parent_trace.stage_value(value)

    def process_primitive(self, primitive, operands, params, /):
        self.heard.append(primitive)
        return self.parent_trace.process_primitive(primitive, operands, params)


def test_no_other_module_reads_a_private_attribute():
    found = [
        f"{path.name}:{node.lineno}"
        for path in SOURCES
        if path.name != "_internals.py"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"_[a-z]\w*|__globals__", node.attr)
        and node.attr not in ("_replace", "_fields")  # of named tuples
        and ast.unparse(node.value) != "self"
        and (path.name, node.attr) != ("states.py", "__globals__")  # of users' functions
    ]
    assert found == []


def test_a_high_level_equation_holds_its_primitive(upgraded):
    (eqn,) = jax.make_jaxpr(jax.checkpoint(jnp.sin))(X).eqns
    assert isinstance(eqn.params[internals.HIGH_LEVEL], primitives.HIGH_LEVEL_PRIMITIVE)


def test_a_name_stack_tells_transforms_from_scopes():
    (eqn,) = jax.make_jaxpr(jax.vmap(jax.named_scope("vmap")(lax.sin)))(X).eqns
    entries = list(internals.entries_of(eqn.source_info.name_stack))
    assert entries == [("vmap", True), ("vmap", False)]


def test_the_scope_of_a_repeated_pass():
    gradient = jax.jit(jax.grad(jax.checkpoint(lambda x: jnp.sin(jnp.sin(x)))))
    assert internals.REPEATED_PASS in gradient.lower(1.0).as_text(debug_info=True)


def test_a_traced_function_takes_another_jaxpr():
    sine, cosine = (jax.jit(fn).trace(X) for fn in (lax.sin, lax.cos))
    assert {"_params", "_lojax"} <= set(dir(sine))
    sine.lower()  # which fills its caches
    changed = internals.with_other_jaxpr(sine, cosine.jaxpr)
    assert changed.jaxpr is cosine.jaxpr
    assert "cosine" in changed.lower().as_text()
    assert "cosine" not in sine.lower().as_text()


def test_a_tracer_names_its_trace():
    found = []
    jax.make_jaxpr(lambda x: found.extend([internals.trace_of(x), internals.current_trace()]))(X)
    assert found[0] is found[1] is not internals.current_trace()


def test_a_nan_in_a_jit_equation_is_recognised():
    closed = jax.make_jaxpr(jax.jit(lambda x: jnp.log(-x)))(X)
    with jax.debug_nans(), pytest.raises(Exception, match="nan") as caught:
        jax.core.eval_jaxpr(closed.jaxpr, closed.consts, X)
    assert internals.is_from_debug_nans(caught.value)


def test_a_pmap_shows_in_its_equations_traceback():
    def is_pmap(transform):
        eqns = jax.make_jaxpr(transform(lambda x: x + 1))(X).eqns
        codes = (code for eqn in eqns for code in locations.inside_jax(eqn.source_info.traceback))
        return internals.PMAP_FILE in (code.co_filename for code in codes)

    assert (is_pmap(jax.pmap), is_pmap(jax.jit)) == (True, False)


def test_the_trace_that_applies_a_policy_is_recognised(upgraded):
    seen = []
    spy = core.Primitive("spy")
    spy.def_bind_with_trace(
        lambda trace, xs, *_: (
            seen.append(internals.has_checkpoint_policy(trace))
            or core.Primitive.bind_with_trace(spy, trace, xs, *_)
        )
    )
    ad.deflinear2(spy, lambda cotangent, _: [cotangent])
    spy.def_impl(lambda x: x)
    spy.def_abstract_eval(lambda x: x)
    fn = jax.checkpoint(lambda x, y: x * spy.bind(y), policy=jax.checkpoint_policies.dots_saveable)
    jax.make_jaxpr(jax.grad(fn))(1.0, 2.0)
    assert set(seen) == {False, True}


def test_a_hidden_trace_is_sent_compiled_functions_and_transfers():
    fn, trace = jax.jit(lambda x: x + 1), Recording()
    fn(X)
    with core.set_current_trace(trace):
        fn(X), fn(X), jax.device_put(X, jax.devices()[0])
    assert [primitive.name for primitive in trace.heard] == ["jit", "jit", "device_put"]


def test_a_hidden_trace_passes_for_its_parent():
    state = core.get_opaque_trace_state()
    with core.set_current_trace(Recording()):
        assert core.get_opaque_trace_state() == state
        jax.sharding.get_mesh()

    def inside_a_trace():
        with core.set_current_trace(Recording()):
            jax.sharding.get_mesh()

    with pytest.raises(ValueError, match="outside of"):
        jax.make_jaxpr(inside_a_trace)()


ASKING = {
    # They skip the traces if they may. Under a watch they are told that they may not.
    "api.py:device_put",
    "pjit.py:_run_python_pjit",
    # They act in another way inside a trace. Under a watch they get the answer for its parent.
    "core.py:_sample_sharding",
    "hijax.py:custom_vjp3.__call__",
    "indexing.py:NDIndexer.from_indices_shape",
    "jax2tf.py:convert",
    "pjit.py:_cpp_pjit",
    "pjit.py:_trace_for_jit",
    "pmap.py:pmap",
    "sharding_impls.py:get_mesh",
    "sharding_impls.py:set_mesh.__init__",
    "stages.py:Compiled.call",
    "stateful_rng.py:stateful_rng",
    # The test itself, and a helper of JAX's own tests.
    "core.py:trace_state_clean",
    "core.py:reset_trace_state",
}


def test_every_place_that_asks_for_the_top_level_has_been_read():
    """For a new one, decide whether it belongs in `SHORTCUTS`, and test it under a watch."""
    found = set()
    for path in Path(jax.__file__).parent.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        for top in (
            ast.parse(text).body if re.search(r"trace_state_clean|is_top_level", text) else ()
        ):
            for member in top.body if isinstance(top, ast.ClassDef) else [top]:
                if re.search(r"(?<!def )(trace_state_clean|is_top_level)\(", ast.unparse(member)):
                    owner = f"{top.name}." if member is not top else ""
                    found.add(f"{path.name}:{owner}{getattr(member, 'name', '')}")
    assert sorted(found - ASKING) == []
    assert {place.partition(":")[2] for place in found} >= internals.SHORTCUTS


def test_each_way_of_lowering_ahead_of_time_passes_the_patch(monkeypatch):
    monkeypatch.setattr(jax.stages.Traced, "lower", jax.stages.Traced.lower)
    seen = []
    internals.call_before_lowering(lambda traced: seen.append(traced.fun_name))

    def marked(x):
        return x

    (
        jax.jit(marked).lower(X),
        jax.jit(marked).trace(X).lower(),
        jax.export.export(jax.jit(marked))(X),
    )
    assert seen == ["marked"] * 3


def test_checkify_takes_a_rule():
    root = core.Primitive("root")
    root.def_impl(jnp.sqrt)
    root.def_abstract_eval(lambda x: x)
    internals.checkify_as(root, jnp.sqrt)
    error, result = checkify.checkify(root.bind, checkify.nan_checks)(-X)
    assert "sqrt" in error.get()
    assert result.shape == X.shape


def test_a_lowering_rule_can_lower_its_whole_program_again():
    texts = []

    def rule(context, x):
        if "again" not in str(context.module_context.module.operation.attributes["sym_name"]):
            texts.append(str(internals.lowered_again("again")))
        return [x]

    call = core.Primitive("lowers_again")
    call.def_abstract_eval(lambda x: x)
    mlir.register_lowering(call, rule, cacheable=False)
    fn = jax.jit(lambda x: jnp.cos(lax.map(jax.jit(call.bind), x)), donate_argnums=0)
    fn.lower(put(np.ones((4, 8), np.float32), AUTO, None, "b"))
    (text,) = texts
    assert "cosine" in text
    assert '[{}, {"b"}]' in text


NEW_IN_0_12 = "acospi asinpi atan2pi atanpi cospi exp2m1 fma fmuladd log2p1 polynomial sinpi tanpi"
NEW_IN_0_11 = (
    "CheckpointNameFwd CustomJVPTraced CustomRoot Einsum PrimalLeftTangentRight log2 "
    "one_minus_square"
)
ABSENT = {(0, 10): f"{NEW_IN_0_12} {NEW_IN_0_11}", (0, 11): f"{NEW_IN_0_12} call closed_call"}


def test_the_tables_name_primitives_that_exist():
    expected = ABSENT.get(jax.__version_info__[:2], "CustomRemat VmapOf call closed_call")
    assert sorted(primitives.ABSENT.difference(expected.split())) == []


@pytest.mark.usefixtures("default_promotion")
def test_the_broadcasts_of_vmap_can_be_told_from_those_of_rank_promotion():
    program = Program(jax.make_jaxpr(jax.vmap(lambda column: column - X))(jnp.ones((2, 3, 1))))
    broadcasts = [op.eqn for op in program.ops if op.primitive is lax.broadcast_in_dim_p]
    assert list(map(internals.is_vmaps_broadcast, broadcasts)) == [False, True]


MOVED = """
import jax, jax.numpy as jnp, numpy as np, pytest
from jax.experimental import checkify

jax.config.update("jax_num_cpu_devices", 2)
checks = checkify.checkify.__globals__
table = checks.pop("error_checks")
del jax.interpreters.mlir.lower_jaxpr_to_module
import broadax as bx
checks["error_checks"] = table

fn, x = bx.fast(lambda x: jnp.sin(x[:, None] * x).sum(), max_bytes=999), np.ones(64, "float32")
assert bx.broadcast_shapes((2, 1), (3,)) == (2, 3)
assert abs(fn(x) - 64 * 64 * np.sin(1)) < 0.1
with pytest.raises(RuntimeError, match="under `checkify`.*private hook has moved"):
    checkify.checkify(fn, checkify.nan_checks)(x)
mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
with pytest.warns(UserWarning, match="automatic mesh.*private hook has moved.*explicit axes"):
    assert abs(fn(jax.device_put(x, jax.NamedSharding(mesh, jax.P("i")))) - fn(x)) < 0.1
"""


def test_a_hook_that_has_moved_fails_only_what_needs_it():
    result = subprocess.run(
        [sys.executable, "-c", MOVED], env=CPU_ONLY, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
