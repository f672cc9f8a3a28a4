"""Two `jax.distributed` processes on this machine compute together under each wrapper."""

import socket
import subprocess
import sys

import pytest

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


HEAD = """
import sys
import jax, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
import broadax as bx

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)


def loss(h, w, labels):
    logits = h @ w.T
    return (jax.nn.logsumexp(logits, 1) - (logits * jax.nn.one_hot(labels, len(w))).sum(1)).mean()


draws = np.random.default_rng(0)
h, w = (draws.normal(size=(n, 16)).astype(np.float32) for n in (524, 1012))
arrays, both = (h, w, draws.integers(0, len(w), len(h))), jax.value_and_grad(loss, (0, 1))
expected = jax.tree.leaves(jax.jit(both)(*arrays))
for kind in AxisType.Auto, AxisType.Explicit:
    mesh = jax.make_mesh((2, 2), ("processes", "devices"), (kind, kind))
    for rows, words in mesh.axis_names, mesh.axis_names[::-1]:
        args = [
            jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(name)), x.__getitem__)
            for x, name in zip(arrays, (rows, words, rows))
        ]
        with jax.set_mesh(mesh):
            stock, ours = (
                jax.jit(f).lower(*args).compile() for f in (both, bx.fast(both, max_bytes=2**14))
            )
        errors = [
            np.abs(shard.data - np.asarray(whole)[shard.index]).max() / np.abs(whole).max()
            for x, whole in zip(jax.tree.leaves(ours(*args)), expected)
            for shard in x.addressable_shards
        ]
        saved = [each.memory_analysis().temp_size_in_bytes for each in (stock, ours)]
        print("result", max(errors), saved[0] / saved[1], sep="|")
jax.distributed.shutdown()
"""


def rows_from_two(script):
    """For each process, the results that it prints."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = sys.executable, "-c", script, address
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
    lines = (output.splitlines() for output in outputs)
    return [[line.split("|")[1:] for line in each if line.startswith("result")] for each in lines]


@pytest.mark.slow
def test_fast_tiles_a_head_whose_rows_or_words_are_split_between_them():
    for rows in rows_from_two(HEAD):
        assert len(rows) == 4
        assert all(float(error) < 1e-5 and float(saving) > 4 for error, saving in rows)


@pytest.mark.slow
def test_each_process_gets_the_total_or_an_error_that_says_why():
    for rows in rows_from_two(WORKER):
        assert len(rows) == 30
        others = {tuple(row[:3]): row[3] for row in rows if row[3] != "12.0"}
        for name in "fast", "precise":
            assert f"jax.pmap(bx.{name}(step))" in others.pop((name, "around", "pmap"))
            assert "TracerArrayConversionError" in others.pop((name, "around", "gather"))
        assert others == {}
