"""Two `jax.distributed` processes on this machine add up their values under each wrapper."""

import socket
import subprocess
import sys

from tests.oracles import CPU_ONLY

WORKER = """
import sys
import jax, numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec as P
import broadax as bx

address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
mine = np.float32([1 + 10 * rank])
mesh = jax.make_mesh((2,), ("i",))
spread = jax.make_array_from_process_local_data(NamedSharding(mesh, P("i")), mine)
total = lambda x: jax.lax.psum(x, "i")
total_of = lambda x: multihost_utils.process_allgather(np.asarray(x)).sum()
same = lambda fn: fn


def pmap(inside, around):
    return around(jax.pmap(inside(total), "i"))(mine)


def local_pmap(inside, around):
    return total_of(around(jax.pmap(inside(lambda x: x.sum())))(mine))


def shard_map(inside, around):
    return around(jax.shard_map(inside(total), mesh=mesh, in_specs=P("i"), out_specs=P()))(spread)


def jit(inside, around):
    return around(jax.jit(inside(lambda x: x.sum())))(spread)


def gather(inside, around):
    return around(lambda x: total_of(inside(same)(x)))(mine)


for name, wrap in [("fast", bx.fast), ("precise", bx.precise), ("watch", bx.watch("raise"))]:
    for program in pmap, local_pmap, shard_map, jit, gather:
        for place, pair in [("inside", (wrap, same)), ("around", (same, wrap))]:
            try:
                result = np.asarray(program(*pair)).item()
            except Exception as error:
                result = repr(error)
            print("result", name, place, program.__name__, result, sep="|")
jax.distributed.shutdown()
"""


def test_each_process_gets_the_total_or_an_error_that_says_why():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = sys.executable, "-c", WORKER, address
    workers = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True, env=CPU_ONLY)
        for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    for output in outputs:
        rows = [line.split("|")[1:] for line in output.splitlines() if line.startswith("result")]
        assert len(rows) == 30
        others = {tuple(row[:3]): row[3] for row in rows if row[3] != "12.0"}
        for name in "fast", "precise":
            assert f"jax.pmap(bx.{name}(step))" in others.pop((name, "around", "pmap"))
            assert "TracerArrayConversionError" in others.pop((name, "around", "gather"))
        assert others == {}
