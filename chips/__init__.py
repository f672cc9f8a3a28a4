"""Compiling for GPUs and TPUs on a machine that has none. Import this before JAX.

When libtpu starts, it asks a cloud metadata server what it runs on, unless these variables have
told it. So wherever libtpu is installed, they are set first, and programs run on the CPU.
"""

import importlib.util
import os

TPU_COMPILER = importlib.util.find_spec("libtpu") is not None

if TPU_COMPILER:
    os.environ.update(
        JAX_PLATFORMS="cpu",
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_LOG_DIR="disabled",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",  # its lock guards a device, and we open none
    )

# Not where JAX may use a real GPU: there the plugin is installed to run programs.
GPU_COMPILER = (
    importlib.util.find_spec("jax_cuda12_plugin") is not None
    and os.environ.get("JAX_PLATFORMS") == "cpu"
)
