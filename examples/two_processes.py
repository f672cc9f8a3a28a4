"""A data-parallel gradient through a broadcast, in two `jax.distributed` processes on one machine.

Run without arguments: it starts both workers, and compares their results with its own.
"""

import json
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import broadax as bx

jax.config.update("jax_platforms", "cpu")

PROCESSES = 2
batch = np.random.default_rng(0).normal(1, 1, (8192, 4)).astype(jnp.bfloat16)
bias = np.zeros(4, jnp.bfloat16)


@jax.jit
@jax.grad
def gradient(bias, batch):
    return jnp.square(batch + bx.broadcast_like(bias, batch)).sum()


def work(address, rank):
    jax.distributed.initialize(
        address, PROCESSES, rank, coordinator_bind_address=address, initialization_timeout=60
    )
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Explicit,))
    shard = np.split(batch, PROCESSES)[rank]  # each process holds only its own rows
    rows = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("data")), shard)
    with jax.set_mesh(mesh):
        print(json.dumps(gradient(bias, rows).tolist()))
    jax.distributed.shutdown()


def launch():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [
        subprocess.Popen([sys.executable, __file__, address, str(rank)], stdout=subprocess.PIPE)
        for rank in range(PROCESSES)
    ]
    try:
        outputs = [worker.communicate(timeout=120)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    if any(worker.returncode for worker in workers):
        sys.exit("a worker failed")

    expected = gradient(bias, batch).tolist()
    print(f"one process: {expected}")
    for rank, output in enumerate(outputs):
        result = next(json.loads(line) for line in output.splitlines() if line.endswith(b"]"))
        print(f"worker {rank}:    {result}")
        np.testing.assert_array_equal(result, expected)
    print("they match")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        work(sys.argv[1], int(sys.argv[2]))
    else:
        launch()
