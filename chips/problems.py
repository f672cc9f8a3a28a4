"""Large programs as people write them for an accelerator, some with a loop by hand as a rival."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.nn import log_softmax, logsumexp

import broadax as bx
from benchmarks import masks
from benchmarks.matmuls import both, contrastive, cross_entropy, head
from benchmarks.pairwise import squared_distances as distances

from . import chains

BF16, F32, INT = jnp.bfloat16, jnp.float32, jnp.int32


class Problem(NamedTuple):
    kind: str
    fn: Callable
    arguments: list
    """The shape and dtype of each. On a mesh, the first axis of those in `split` is sharded."""
    derive: Callable | None = both
    by_hand: Callable | None = None
    split: tuple = (0,)


def capped(h, w, labels):
    return cross_entropy(30 * jnp.tanh((h @ w.T).astype(F32) / 30), labels).mean()


def shifted(h, w, labels):
    losses = cross_entropy((h @ w.T).astype(F32)[:, :-1], labels[:, 1:])
    return (losses * (labels[:, 1:] > 0)).sum() / (labels[:, 1:] > 0).sum()


def with_z_loss(h, w, labels):
    logits = jnp.einsum("btd,vd->btv", h, w, preferred_element_type=F32)
    total = logsumexp(logits, -1, keepdims=True)
    losses = -(jax.nn.one_hot(labels, len(w)) * (logits - total)).sum(-1)
    return (losses + 1e-4 * total[..., 0] ** 2).mean()


def likelihoods(h, w, labels):
    return jnp.take_along_axis(log_softmax((h @ w.T).astype(F32)), labels[..., None], -1)[..., 0]


def picked(h, w, labels):
    return -likelihoods(h, w, labels).mean()


def preference(h, w, labels, reference):
    """The first half of the batch is preferred to the second."""
    chosen, rejected = jnp.split(likelihoods(h, w, labels).sum(-1) - reference, 2)
    return -jax.nn.log_sigmoid(0.1 * (chosen - rejected)).mean()


def preference_in_pairs(h, w, labels, other_h, other_labels):
    margin = likelihoods(h, w, labels).sum(-1) - likelihoods(other_h, w, other_labels).sum(-1)
    return -jax.nn.log_sigmoid(0.1 * margin).mean()


def distillation(h, w, teacher_h, teacher_w):
    student, teacher = ((a @ b.T).astype(F32) / 2 for a, b in ((h, w), (teacher_h, teacher_w)))
    return optax.losses.kl_divergence(log_softmax(student), jax.nn.softmax(teacher)).mean()


def head_by_hand(h, w, labels):
    """Three matmuls for each 2,048 rows. Only the logits and their gradient are stored."""

    def step(total, chunk):
        logits = (chunk[0] @ w.T).astype(F32)
        is_label, norm = (
            jnp.arange(len(w)) == chunk[1][:, None],
            logsumexp(logits, 1, keepdims=True),
        )
        g = ((jnp.exp(logits - norm) - is_label) / len(h)).astype(h.dtype)
        value = (norm[:, 0] - jnp.where(is_label, logits, 0).sum(1)).sum() / len(h)
        return total + jnp.matmul(g.T, chunk[0], preferred_element_type=F32), (value, g @ w)

    chunks = h.reshape(-1, 2048, h.shape[1]), labels.reshape(-1, 2048)
    dw, (values, dh) = lax.scan(step, jnp.zeros(w.shape), chunks)
    return values.sum(), (dh.reshape(h.shape), dw.astype(w.dtype))


def of_head(fn, tokens, width, words, *more, dtype=BF16):
    arguments = [((*tokens, width), dtype), ((words, width), dtype), (tokens, INT), *more]
    by_hand = head_by_hand if fn is head and dtype == BF16 else None
    split = tuple(i for i, (shape, _) in enumerate(arguments) if shape[0] == tokens[0])
    return Problem("heads", fn, arguments, both, by_hand, split)


def clip(a, b):
    scores = (a @ b.T).astype(F32) / 0.07
    return -(jnp.diag(log_softmax(scores, 0)) + jnp.diag(log_softmax(scores, 1))).mean()


def two_sided(a, b):
    scores, labels = (a @ b.T).astype(F32), jnp.arange(len(a))
    return (cross_entropy(scores, labels) + cross_entropy(scores.T, labels)).mean()


def of_contrastive(fn, pairs, width, by_hand=None):
    """Both sides have to grow on a mesh, and so each device has four times the work."""
    return Problem("contrastive", fn, [((pairs, width), BF16)] * 2, both, by_hand, (0, 1))


def two_sided_by_hand(a, b):
    """Its second loop takes for granted that the scores have the same bits as in the first."""
    chunks, count = a.reshape(-1, 4096, a.shape[1]), len(a)

    def forward(columns, a):
        scores = (a @ b.T).astype(F32)
        return jnp.logaddexp(columns, logsumexp(scores, 0)), logsumexp(scores, 1)

    def backward(db, chunk):
        scores = (chunk[0] @ b.T).astype(F32)
        g = ((jnp.exp(scores - chunk[1][:, None]) + jnp.exp(scores - columns)) / count).astype(BF16)
        return db + jnp.matmul(g.T, chunk[0], preferred_element_type=F32), g @ b

    columns, rows = lax.scan(forward, jnp.full(count, -jnp.inf), chunks)
    db, da = lax.scan(backward, jnp.zeros(b.shape), (chunks, rows))
    value = (rows.ravel() + columns - 2 * (a * b).sum(1, F32)).mean()
    return value, (da.reshape(a.shape) - 2 * b / count, db.astype(BF16) - 2 * a / count)


def sigmoid_pairs(a, b):
    return -jax.nn.log_sigmoid((2 * jnp.eye(len(a)) - 1) * (a @ b.T).astype(F32)).mean()


def search_by_hand(q, keys):
    def chunk(q):
        scores = (q @ keys.T).reshape(len(q), -1, 256)
        groups = jnp.sort(lax.optimization_barrier(lax.top_k(scores.max(2), 10))[1])
        best = jnp.take_along_axis(scores, groups[..., None], 1).reshape(len(q), -1)
        values, places = lax.optimization_barrier(lax.top_k(best, 10))
        return values, jnp.take_along_axis(groups, places // 256, 1) * 256 + places % 256

    return jax.tree.map(jnp.vstack, lax.map(chunk, q.reshape(-1, 512, q.shape[1])))


def expanded(x, y):
    return (x * x).sum(1)[:, None] - 2 * x @ y.T + (y * y).sum(1)


def lloyd(x, centres):
    nearest = expanded(x, centres).argmin(1)
    return jax.ops.segment_sum(x, nearest, len(centres))


def of_search(fn, queries, keys, width, dtype=BF16, by_hand=None):
    return Problem("search", fn, [((n, width), dtype) for n in (queries, keys)], None, by_hand)


def forces(x, y):
    d = x[:, None] - y
    return (d * lax.rsqrt((d * d).sum(-1, keepdims=True) + 0.01) ** 3).sum(1)


def forces_by_hand(x, y):
    def chunk(x):
        d = [x[:, k, None] - y[:, k] for k in range(3)]
        weight = lax.rsqrt(sum(each * each for each in d) + 0.01) ** 3
        terms, zeros = tuple(each * weight for each in d), (jnp.float32(0),) * 3
        return jnp.stack(lax.reduce(terms, zeros, lambda a, b: tuple(map(jnp.add, a, b)), [1]), 1)

    return lax.map(chunk, x.reshape(-1, 2500, 3)).reshape(x.shape)


def chamfer(x, y):
    return (d := distances(x, y)).min(0).sum() + d.min(1).sum()


def of_pairs(fn, count, width=3, derive=both):
    return Problem("pairs", fn, [((count, width), F32)] * 2, derive)


def attention(q, k, v):
    return (jax.nn.dot_product_attention(q, k, v).astype(F32) ** 2).sum()


def attention_by_einsum(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(F32) / 11)
    return (jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v).astype(F32) ** 2).sum()


def of_attention(fn, *shape, derive=partial(jax.value_and_grad, argnums=(0, 1, 2))):  # noqa: B008
    return Problem("attention", fn, [(shape, BF16)] * 3, derive, None, (0, 1, 2))


def under(mask):
    def loss(q, k, v):
        ids = jnp.tile(masks.documents(q.shape[1]), (len(q), 1))
        return masks.loss_of(masks.ATTENTION[mask])(q, k, v, ids)

    return of_attention(loss, 1, 16_384, 16, 128)._replace(kind="masks")


def last_tokens(h, w):
    return logsumexp((h @ w.T)[:, -1025:-1], -1).mean()


def quantiser(x, codebook):
    codes = jax.nn.one_hot(expanded(x, codebook).argmin(1), len(codebook), dtype=x.dtype)
    return ((codes @ codebook - x) ** 2).mean()


def of_chain(fn, dtype, *shapes, derived=True):
    derive = partial(jax.value_and_grad, argnums=range(len(shapes))) if derived else None
    return Problem("chains", fn, [(shape, dtype) for shape in shapes], derive)


def top_ten(q, keys):
    return lax.top_k(q @ keys.T, 10)


_TEACHER = ((16_384, 4096), BF16), ((128_256, 4096), BF16)
_UP, _DOWN = (4096, 16_384), (16_384, 4096)
_LAYERS = (1024, 4096), (4096, 1024)
_STATES = *[(2048, 8, 3072)] * 2, (3072, 16), *[(2048, 8, 16)] * 2
_OTHER = ((4, 2048, 2048), BF16), ((4, 2048), INT)
PROBLEMS = {
    "head, 256k words": of_head(head, (8192,), 2304, 256_000),
    "head, 4,096 tokens": of_head(head, (4096,), 4096, 128_256),
    "head, 16k tokens": of_head(head, (16_384,), 4096, 128_256),
    "head, 64k tokens": of_head(head, (65_536,), 2048, 131_072),
    "head, 512k words": of_head(head, (8192,), 1024, 524_288),
    "head, odd sizes": of_head(picked, (6, 1999), 768, 50_257),
    "head, float32": of_head(head, (16_384,), 1024, 65_536, dtype=F32),
    "capped head": of_head(capped, (4, 2048), 3584, 256_000),
    "shifted head": of_head(shifted, (8, 2048), 2048, 151_936),
    "head with a z-loss": of_head(with_z_loss, (8, 2048), 2048, 131_072),
    "preference": of_head(preference, (8, 2048), 2048, 128_256, ((8,), F32)),
    "preference, two batches": of_head(preference_in_pairs, (4, 2048), 2048, 128_256, *_OTHER),
    "distillation": Problem(
        "heads",
        distillation,
        [((16_384, 2048), BF16), ((128_256, 2048), BF16), *_TEACHER],
        split=(0, 2),
    ),
    "two-sided": of_contrastive(two_sided, 65_536, 768, two_sided_by_hand),
    "two-sided, by diagonals": of_contrastive(clip, 32_768, 1024),
    "two-sided, all bfloat16": of_contrastive(contrastive, 50_000, 512),
    "sigmoid pairs": of_contrastive(sigmoid_pairs, 65_536, 768),
    "top_k": of_search(top_ten, 10_240, 2**20, 768, by_hand=search_by_hand),
    "top_k, odd sizes": of_search(
        lambda q, k: lax.top_k(-expanded(q, k), 100), 5000, 999_983, 128, F32
    ),
    "approx_min_k": of_search(lambda q, k: lax.approx_min_k(-q @ k.T, 10), 10_240, 2**18, 256),
    "argsort": of_search(lambda q, k: jnp.argsort(-q @ k.T, 1)[:, :10], 10_240, 2**18, 256),
    "k-means": of_search(lloyd, 10**6, 4096, 128, F32),
    "nearest point": of_search(lambda x, y: distances(x, y).argmin(1), 10**5, 10**5, 3, F32),
    "forces": of_pairs(forces, 10**5, derive=None)._replace(by_hand=forces_by_hand),
    "potential": of_pairs(lambda x, y: lax.rsqrt(distances(x, x) + 0.01).sum() + y[0, 0], 10**5),
    "density": of_pairs(lambda x, y: jnp.log(jnp.exp(-distances(x, y)).sum(1)).sum(), 10**5),
    "log density": of_pairs(lambda x, y: logsumexp(-distances(x, y), 1).sum(), 10**5),
    "kernel product": of_pairs(lambda x, y: jnp.exp(-distances(x, y)) @ y, 10**5, derive=None),
    "Chamfer": of_pairs(chamfer, 10**5),
    "Chamfer, 16 features": of_pairs(chamfer, 32_768, 16),
    "attention": of_attention(attention, 1, 16_384, 16, 128),
    "attention, by einsum": of_attention(attention_by_einsum, 4, 8192, 8, 64),
    **{f"attention, {mask}": under(mask) for mask in list(masks.ATTENTION)[1:]},
    "sliced head": Problem(
        "unread", last_tokens, [((8, 4096, 2048), BF16), ((151_936, 2048), BF16)]
    ),
    "quantiser": Problem("unread", quantiser, [((131_072, 256), F32), ((16_384, 256), F32)]),
    "attention, forward": of_attention(attention, 1, 32_768, 8, 128, derive=None),
    "feed-forward": of_chain(chains.feed_forward, BF16, (262_144, 4096), _UP, _DOWN),
    "gated": of_chain(chains.gated, BF16, (131_072, 4096), _UP, _UP, _DOWN),
    "experts": of_chain(
        chains.experts, BF16, (65_536, 1024), (8, 1024, 4096), (8, 4096, 1024), (1024, 8)
    ),
    "a network on pairs": of_chain(chains.on_pairs, F32, (3072, 128), (256, 256), (256, 1)),
    "clipped": of_chain(chains.clipped, F32, (512, 128, 1024), *_LAYERS, derived=False),
    "state space": of_chain(partial(chains.state_space, chains.by_scan), F32, *_STATES),
    "state space, associative": of_chain(
        partial(chains.state_space, chains.by_associative_scan), F32, *_STATES
    ),
    "sampled": of_chain(chains.sampled, BF16, (16_384, 2048), (2048, 151_936), derived=False),
    "dropout": of_chain(chains.with_dropout, BF16, *[(16, 8192, 64)] * 3),
    "convolved": of_chain(
        chains.convolved, F32, (1024, 128, 128, 3), (3, 3, 3, 128), (3, 3, 128, 128)
    ),
    "factorised": of_chain(chains.factorised, F32, (8192, 256, 3), (8192, 256)),
    "solved": of_chain(chains.solved, F32, (8192, 256, 3), (8192, 256)),
    "variances": of_chain(
        chains.variances, F32, (2048, 2048), (2048, 3), (10**6, 3), derived=False
    ),
}


def chosen(only):
    """The names of the problems that `only` names, or whose kind it does. With none, of all."""
    return [name for name, x in PROBLEMS.items() if not only or {name, x.kind} & set(only)]


def ways_of(problem):
    """Stock JAX, `fast` with the derivative inside and outside, and a loop by hand."""
    if not problem.derive:
        return problem.fn, bx.fast(problem.fn), None, problem.by_hand
    stock = problem.derive(problem.fn)
    return stock, bx.fast(stock), problem.derive(bx.fast(problem.fn)), problem.by_hand
