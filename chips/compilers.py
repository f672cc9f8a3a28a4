"""The chips that we compile for, and compiling a function for one."""

import functools

import jax
import numpy as np
from jax.experimental.topologies import get_topology_desc
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from . import GPU_COMPILER, TPU_COMPILER

_TPUS = {"TPU v5e": "v5e:2x2", "TPU v6e": "v6e:2x2"}
# Compute capability, cores, float units per core, shared KiB per core, L2 MiB, GB/s and GHz.
_GPUS = {"A100": (8, 108, 64, 164, 40, 2039, 1.41), "H100": (9, 132, 128, 228, 50, 3352, 1.98)}

GPUS, TPUS = tuple(_GPUS), tuple(_TPUS)
CHIPS = GPUS + TPUS
INSTALLED = GPUS * GPU_COMPILER + TPUS * TPU_COMPILER
"""The chips whose compiler is installed."""


def _gpu_description(name, major, cores, units, shared, cache, bandwidth, clock):
    """What XLA would otherwise ask the card."""
    return f"""
    gpu_device_info {{
      cuda_compute_capability {{ major: {major} }}
      core_count: {cores} fpus_per_core: {units} clock_rate_ghz: {clock}
      device_memory_size: {80 * 2**30} memory_bandwidth: {bandwidth * 10**9}
      l2_cache_size: {cache * 2**20}
      shared_memory_per_core: {shared * 1024} shared_memory_per_block_optin: {(shared - 1) * 1024}
      shared_memory_per_block: 49152
      threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
      registers_per_core_limit: 65536 registers_per_block_limit: 65536
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    }}
    platform_name: "CUDA" device_description_str: "NVIDIA {name}"
    dnn_version_info {{ major: 9 minor: 7 }} runtime_version {{ major: 12 minor: 9 }}
    """


@functools.cache
def _four_devices(chip):
    if chip in _TPUS:
        return get_topology_desc(_TPUS[chip], "tpu").devices
    description = _gpu_description(chip, *_GPUS[chip])
    return get_topology_desc(chip, "cuda", topology="1x1x4", target_config=description).devices


def mesh_of(chip, devices=1, kind=AxisType.Auto):
    """A mesh of up to four of `chip`, along the axis "data"."""
    return Mesh(np.array(_four_devices(chip)[:devices]), ("data",), axis_types=(kind,))


def array(mesh, shape, dtype, *parts):
    """An argument to compile for, split as `PartitionSpec(*parts)`."""
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*parts)))


def compiled(fn, *args):
    """`fn` as the chip of `args` would run it."""
    mesh = args[0].sharding.mesh
    platform = "tpu" if mesh.devices.flat[0].platform == "tpu" else "cuda"
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(fn, keep_unused=True).trace(*args)
        return traced.lower(lowering_platforms=(platform,)).compile()


def scratch(program):
    """The bytes that each device needs besides arguments and results."""
    return program.memory_analysis().temp_size_in_bytes
