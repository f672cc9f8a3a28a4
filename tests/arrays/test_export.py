import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import broadax as bx
from tests.oracles import BF16, CPU_ONLY, exact_sum, normal, pullback


def bias_gradient(bias, g):
    return pullback(lambda b: bx.broadcast_like(b, g), bias, g)


def lowered(platforms, dtype):
    args = jax.ShapeDtypeStruct((3,), dtype), jax.ShapeDtypeStruct((100_003, 3), dtype)
    return export.export(jax.jit(bias_gradient), platforms=platforms)(*args).mlir_module()


@pytest.mark.parametrize("dtype", [BF16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_one_float32_reduce_and_no_plan(platform, dtype):
    text = lowered([platform], dtype)
    (reduce,) = re.findall(r"stablehlo\.reduce\(.*", text)
    assert "applies stablehlo.add" in reduce
    assert "tensor<100003x3xf32>" in reduce
    assert not re.search("optimization_barrier|slice|custom_call", text)


def test_a_multi_platform_export_plans_for_the_cpu_alone():
    text = lowered(["cpu", "cuda"], BF16)
    assert "optimization_barrier" in text
    assert re.search(r"applies stablehlo\.add.*tensor<100003x3xf32>", text)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (5, 3)])
def test_every_function_with_symbolic_sizes(rows, columns):
    def everything(bias, g):
        stretched = [
            bx.broadcast_to(bias, g.shape),
            bx.expand(bias, (g.shape[0], -1)),
            bx.broadcast_left(bias, g.shape[0]),
            bx.elementwise(jax.lax.add)(bias, g) - g,
        ]
        return stretched, [
            bx.sum_to_shape(g, bias.shape),
            bx.sum_like(g, bias),
            bias_gradient(bias, g),
        ]

    bias, g = normal(columns), normal((rows, columns))
    specs = export.symbolic_args_specs((bias, g), ("c", "r, c"))
    stretched, sums = export.export(jax.jit(everything))(*specs).call(bias, g)
    for got in stretched:
        np.testing.assert_allclose(got, np.broadcast_to(bias, g.shape), atol=1e-6)
    for got in sums:
        np.testing.assert_allclose(got, exact_sum(g, bias.shape), atol=1e-6)


LOAD = """
import sys, jax, jax.numpy as jnp
program = jax.export.deserialize(bytearray(sys.stdin.buffer.read()))
print(program.call(jnp.zeros(3, "bfloat16"), jnp.ones((32768, 3), "bfloat16")).tolist())
assert "broadax" not in sys.modules
"""


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["rows", "32768"])
def test_a_serialized_program_runs_without_broadax(rows):
    specs = jnp.zeros(3, BF16), jax.ShapeDtypeStruct(export.symbolic_shape(f"{rows}, 3"), BF16)
    program = export.export(jax.jit(bias_gradient), platforms=["cpu"])(*specs)
    assert set(re.findall(r"custom_call @(\w+)", program.mlir_module())) <= {"shape_assertion"}
    output = subprocess.check_output(
        [sys.executable, "-c", LOAD], input=program.serialize(), env=CPU_ONLY, timeout=120
    )
    assert output.decode().strip() == "[32768.0, 32768.0, 32768.0]"
