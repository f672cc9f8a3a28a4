"""Programs with and without an accidental broadcast. Model-written and model-labelled.

Each takes its arguments by name from `SHAPES`, and has its suspect operation on its last line.
"""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.optimize import minimize

import broadax as bx

N, F, T = 8, 3, 5
SHAPES = {
    "y": (N,),
    "w": (N,),
    "column": (N, 1),
    "row": (1, N),
    "x": (N, F),
    "square": (N, N),
    "bias": (F,),
    "head": (F, 1),
    "labels": (N,),
    "label_column": (N, 1),
    "sequence": (N, T, F),
    "images": (N, 6, 6, F),
    "masks": (N, 1, 6, 6),
    "maps": (N, 6, 6),
    "padding": (N, 1, 1, T),
    "tokens": (N, T),
    "columns": (T, N, 1),
    "vectors": (T, N),
    "stack": (4, 7, 4),
    "cube": (4, 4, 4),
    "pooled": (N, 1, 1, F),
    "rows": (N, 1, F),
    "sequence_column": (N, T, 1),
    "slope": (),
    "weight": (1,),
    "heads": (T, F, 1),
}
KEY = jax.random.key(0)


def arguments(fn):
    return [
        jax.ShapeDtypeStruct(
            SHAPES[name], "int32" if "label" in name or name == "tokens" else "float32"
        )
        for name in inspect.signature(fn).parameters
    ]


def values(fn):
    """Real arguments."""
    return [jnp.ones(x.shape, x.dtype) for x in arguments(fn)]


def linen(module, *args, **kwargs):
    return module.init_with_output(KEY, *args, **kwargs)[0]


BUGGY = {
    "squared error": lambda column, y: jnp.mean((column - y) ** 2),
    "absolute error, reversed": lambda column, y: jnp.abs(y - column).mean(),
    "row against column": lambda row, column: row - column,
    "one-column matmul": lambda x, head, y: x @ head - y,
    "one-column matmul and bias": lambda x, head, y: jnp.tanh(x @ head + jnp.ones(1)) - y,
    "one-column einsum": lambda x, head, y: jnp.einsum("nf,fo->no", x, head) - y,
    "flax head": lambda x, y: linen(nn.Dense(1), x) - y,
    "flax head after relu": lambda x, y: nn.relu(linen(nn.Dense(1), x)) - y,
    "equinox head": lambda x, y: jax.vmap(eqx.nn.Linear(F, 1, key=KEY))(x) - y,
    "one-column embedding": lambda labels, y: linen(nn.Embed(9, 1), labels) + y,
    "cross-entropy by hand": lambda column, y: y * jax.nn.log_sigmoid(column),
    "optax cross-entropy": lambda column, y: optax.sigmoid_binary_cross_entropy(column, y),
    "optax huber": lambda column, y: optax.huber_loss(column, y),
    "optax hinge": lambda column, y: optax.hinge_loss(column, y),
    "gaussian likelihood": lambda column, y: jax.scipy.stats.norm.logpdf(y, column, 1.0),
    "xlogy": lambda column, y: jax.scipy.special.xlogy(y, column),
    "logaddexp": lambda column, y: jnp.logaddexp(column, y),
    "accuracy": lambda x, label_column: jnp.mean(x.argmax(-1) == label_column),
    "threshold": lambda column, labels: (column > 0) == labels,
    "argmax with keepdims": lambda x, labels: x.argmax(-1, keepdims=True) != labels,
    "isclose": lambda column, y: jnp.isclose(column, y),
    "two masks": lambda column, y: (column > 0) & (y > 0),
    "where on the condition": lambda column, y: jnp.where(y > 0, column, 0.0),
    "where on the branches": lambda column, y: jnp.where(column > 0, column, y),
    "clip": lambda column, y: jnp.clip(column, y, 1.0),
    "maximum": lambda column, y: jnp.maximum(column, y),
    "sum with keepdims": lambda x, y: x.sum(-1, keepdims=True) - y,
    "square sum with keepdims": lambda square, y: square.sum(-1, keepdims=True) * y,
    "bfloat16 mean with keepdims": lambda x, y: x.astype("bfloat16").mean(1, keepdims=True) - y,
    "norm with keepdims": lambda x, y: y / jnp.linalg.norm(x, axis=1, keepdims=True),
    "logsumexp with keepdims": lambda x, y: jax.nn.logsumexp(x, 1, keepdims=True) - y,
    "median with keepdims": lambda x, y: jnp.median(x, 1, keepdims=True) - y,
    "temporal difference": lambda x, y, w: y + 0.99 * x.max(1, keepdims=True) * (1 - w),
    "picked log-probability": lambda x, labels, w: jnp.take_along_axis(x, labels[:, None], 1) * w,
    "indexing by a column": lambda x, label_column: x[jnp.arange(N), label_column],
    "sliced column": lambda x, y: x[:, :1] - y,
    "split column": lambda x, y: jnp.split(x, F, axis=1)[0] - y,
    "weights after a correct difference": lambda column, y, w: (column - y[:, None]) ** 2 * w,
    "column of noise": lambda y: y + jax.random.normal(KEY, (N, 1)),
    "segmentation mask": lambda masks, maps: masks * maps,
    "in jit": lambda column, y: jax.jit(lambda a, b: a - b)(column, y),
    "in checkpoint": lambda column, y: jax.checkpoint(lambda a, b: jnp.sin(a - b))(column, y),
    "in cond": lambda column, y: lax.cond(y[0] > 0, lambda: (column - y).sum(), y.sum),
    "in scan": lambda columns, y: lax.map(lambda c: c - y, columns),
    "in while": lambda column, y: lax.while_loop(
        lambda c: c < 1, lambda c: (column - y).sum() ** 2 + 1, 0.0
    ),
    "in vmap": lambda columns, vectors: jax.vmap(lambda a, b: a - b)(columns, vectors),
    "in vmap, shared target": lambda columns, y: jax.vmap(lambda a: a - y)(columns),
    "lax on equal ranks": lambda row, column: lax.sub(row, column),
    "a column that a reshape keeps": lambda sequence_column, tokens: (
        sequence_column.reshape(-1, 1) - tokens.reshape(-1)
    ),
    "segment_sum of a column": lambda column, labels, y: jax.ops.segment_sum(column, labels, N) - y,
    "pooled features": lambda pooled, x: pooled - x,
    "vecdot": lambda rows, x: jnp.vecdot(rows, x),
    "matmul": lambda rows, x: rows[..., None] @ x[:, None],
    "einsum": lambda rows, x: jnp.einsum("...i,...i", rows, x),
    "a column made for a matmul": lambda square, y: square @ y[:, None] - y,
    "another column, transposed": lambda column, x, head: x @ head - column.T,
    "hypot": lambda column, y: jnp.hypot(column, y),
    "accuracy of a fresh layer": lambda x, y: linen(nn.Dense(1), x) > y,
    "a column from either branch": lambda column, y, w: (
        lax.cond(y[0] > 0, lambda: column, lambda: y[:, None]) - w
    ),
    "the same, in the other order": lambda column, y, w: (
        lax.cond(y[0] > 0, lambda: y[:, None], lambda: column) - w
    ),
    "a convolution's one channel": lambda images, maps: (
        linen(nn.Conv(1, (3, 3)), images[:6]) * maps[:6]
    ),
    "a column of labels, one-hot": lambda x, label_column: x * jax.nn.one_hot(label_column, F),
    "a column of labels, classes first": lambda label_column, y: (
        jax.nn.one_hot(label_column, F, axis=0) * y
    ),
    "segment_sum into other rows": lambda column, labels, y: (
        jax.ops.segment_sum(column, labels, T) - y[:T]
    ),
    "a scatter into zeros_like": lambda column, labels, y: (
        jnp.zeros_like(column[:T]).at[labels].add(column) - y[:T]
    ),
    "a column made for a slope": lambda w, slope, y: w.reshape(-1, 1) * slope - y,
    "a column made for one weight": lambda w, weight, y: w[:, None] * weight - y,
    "a state of one number": lambda slope, y: (
        lax.scan(lambda c, _: (c / 2, c), jnp.array([slope]), length=N)[1] - y
    ),
    "segment_sum of a column of ones": lambda labels, y: (
        jax.ops.segment_sum(jnp.ones((N, 1)), labels, T) - y[:T]
    ),
    "an ensemble on shared data": lambda heads, x, y: jax.vmap(lambda h: x @ h - y)(heads),
    "in vmap, along axis 1": lambda sequence_column, tokens: jax.vmap(lambda a, b: a - b, 1)(
        sequence_column, tokens
    ),
    "a column that was flattened and restored": lambda column, y: (
        (lambda flat, restore: restore(2 * flat))(*ravel_pytree(column)) - y
    ),
    "in vmap, with neither operand mapped": lambda column, y: jax.vmap(lambda k: k * (column - y))(
        y
    ),
    "in two vmaps, of which one maps it": lambda columns, y: jax.vmap(
        lambda k: jax.vmap(lambda a: k * (a - y))(columns)
    )(y),
    "an ensemble of slopes on a shared column": lambda bias, column, y: jax.vmap(
        lambda slope: slope * column - y
    )(bias),
    "an ensemble of slopes on a column made for them": lambda bias, w, y: jax.vmap(
        lambda slope: slope * w.reshape(-1, 1) - y
    )(bias),
    "an ensemble on a shared column of labels": lambda sequence, label_column: jax.vmap(
        lambda logits: logits * jax.nn.one_hot(label_column, F), 1
    )(sequence),
}

MISALIGNED = {
    "row sums": lambda square: square / square.sum(1),
    "row means": lambda square: square - square.mean(-1),
    "row maxima": lambda square: square - square.max(1),
    "row medians": lambda square: square - jnp.median(square, 1),
    "norms": lambda square: square / (jnp.linalg.norm(square, axis=1) + 1e-6),
    "norms by hand": lambda square: square * lax.rsqrt((square * square).sum(1)),
    "norms of a stack": lambda stack: stack / jnp.linalg.norm(stack, axis=(1, 2)),
    "the middle axis": lambda cube: cube - cube.mean(1),
    "half the axes put back": lambda cube: cube / cube.sum((1, 2))[:, None],
    "softmax": lambda square: jnp.exp(square) / jnp.exp(square).sum(-1),
    "log_softmax": lambda square: square - jax.nn.logsumexp(square, 1),
    "deviations": lambda square: (square - square.mean(1, keepdims=True)) / square.std(1),
    "similarities": lambda x: (lambda s: s - s.max(1))(x @ x.T),
    "the best of each row": lambda square: jnp.where(square == square.max(1), square, 0),
    "masked means": lambda square: square - (square * (square > 0)).mean(1),
    "in vmap": lambda cube: jax.vmap(lambda a: a / a.sum(1))(cube),
    "in scan": lambda cube: lax.map(lambda a: a / a.sum(1), cube),
    "dueling heads": lambda square, column: column + square - square.mean(1),
    "deviations with gaps": lambda square: square / jnp.nanstd(square, 1),
    "norms by einsum": lambda square: square / jnp.einsum("ij,ij->i", square, square) ** 0.5,
    "reduced in jit": lambda square: square / jax.jit(lambda a: a.sum(1))(square),
}


def layer_norm(x, bias):
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    return (x - mean) * (bias * lax.rsqrt(variance + 1e-5)) + bias


def rotary(sequence):
    angles = jnp.arange(T)[:, None] / 10000 ** (jnp.arange(F) / F)
    return sequence * jnp.cos(angles)


def scaled_by_degrees(square):
    scale = jnp.where(square.sum(1) > 0, square.sum(1) ** -0.5, 0)
    return square * scale * scale[:, None]


def diffusion_map(square):
    degrees = square.sum(1)
    return square / degrees[:, None] / degrees


def forward_algorithm(square, y):
    for _ in range(3):
        y = jax.nn.logsumexp(square + y, 1)
    return y


def in_a_while_test(y, column):
    marked = y[:, None]
    return lax.while_loop(lambda c: (marked - y).sum() > c, lambda c: c + column.sum() + 9, 0.0)


def attention(sequence, padding):
    mask = (padding > 0) & jnp.tril(jnp.ones((T, T), bool))
    return jnp.where(mask, jnp.einsum("bqf,bkf->bqk", sequence, sequence)[:, None], -1e9)


SOUND = {
    "bias": lambda x, bias: x + bias,
    "scalar": lambda x, y: x * y.sum() + 2,
    "row weights": lambda x, y: x * y[:, None],
    "matching columns": lambda column, y: column - y.reshape(-1, 1),
    "squeezed head": lambda x, head, y: (x @ head).squeeze(-1) - y,
    "centring": lambda x: x - x.mean(1, keepdims=True),
    "standardising": lambda x: (x - x.mean(0)) / x.std(0),
    "softmax": lambda x: jax.nn.log_softmax(x) * jax.nn.softmax(x),
    "layer norm by hand": layer_norm,
    "square layer norm by hand": lambda square, y: layer_norm(square, y),
    "a norm over more axes than its scale has": lambda images, bias: (
        bias * lax.rsqrt(images.var((1, 2, 3), keepdims=True)) * images
    ),
    "two added axes": lambda y, bias: y[:, None] - bias[None, :],
    "one added axis": lambda y, w: y[:, None] - w,
    "added leading axis": lambda column, y: column - y[None],
    "expand_dims": lambda y, w: jnp.expand_dims(y, 1) * w,
    "reshape": lambda y, w: y.reshape(-1, 1) * w,
    "added axis, then arithmetic": lambda y, w: jnp.exp(2 * y[:, None] + 1) - w,
    "added axis, then transposed": lambda y, w: y[None].T - w,
    "added axis, then sliced": lambda y, w: y[:, None][1:] - w,
    "added axis into jit": lambda y, w: jax.jit(lambda a, b: a - b)(y[:, None], w),
    "added axis out of jit": lambda y, w: jax.jit(lambda a: a[:, None])(y) - w,
    "added axis into scan": lambda vectors, y: lax.map(lambda a: a - y, vectors[..., None]),
    "added axis into cond": lambda y, w: lax.cond(y[0] > 0, jnp.add, jnp.subtract, y[:, None], w),
    "added axis into where": lambda y, w: jnp.where(y[:, None] > 0, w, 0.0),
    "added axis after a sum": lambda x, y: x.sum(1)[:, None] - y,
    "added axis through a layer": lambda x: linen(nn.Dense(4), x[:, None]) + linen(nn.Dense(4), x),
    "pairwise distances": lambda x: jnp.linalg.norm(x[:, None] - x[None] + 1, axis=-1),
    "outer": lambda y, bias: jnp.outer(y, bias) + jnp.add.outer(y, bias),
    "kron": lambda x, square: jnp.kron(x, square),
    "meshgrid": lambda y, w: jnp.add(*jnp.meshgrid(y, w, sparse=True)),
    "ix_": lambda square, labels: square[jnp.ix_(labels, labels)],
    "one_hot": lambda labels: jax.nn.one_hot(labels, F).T + jax.nn.one_hot(labels, F, axis=0),
    "triangles": lambda square: jnp.tril(square) + jnp.eye(N) + jnp.tri(N),
    "linspace and vander": lambda y: jnp.linspace(y, 2 * y, N) + jnp.vander(y),
    "covariance": lambda x: jnp.corrcoef(x),
    "decompositions": lambda square: jnp.linalg.eigh(square)[1] + jnp.linalg.svd(square)[0],
    "resize": lambda images: jax.image.resize(images, (N, 9, 9, F), "linear"),
    "length mask": lambda labels: jnp.arange(T) < labels[:, None],
    "rotary angles": rotary,
    "attention mask": attention,
    "dot_product_attention": lambda images: jax.nn.dot_product_attention(
        images, images, images, is_causal=True
    ),
    "vmap over scalars": lambda y, bias: jax.vmap(lambda a: a * bias)(y),
    "vmap over size-1 rows": lambda column, bias: jax.vmap(lambda a: a * bias)(column),
    "nested vmap": lambda y, w: jax.vmap(lambda a: jax.vmap(lambda b: a - b)(w))(y),
    "vmap of where": lambda column, y: jax.vmap(lambda a: jnp.where(a > 0, y, 0.0))(column),
    "jacobians": lambda x, bias: jax.hessian(lambda b: jnp.tanh(x * b).sum())(bias),
    "jnp.broadcast_to": lambda column, y: jnp.broadcast_to(column, (N, N)) - y,
    "jnp.broadcast_arrays": lambda column, y: jnp.subtract(*jnp.broadcast_arrays(column, y)),
    "broadax arrays": lambda column, y: bx.elementwise(lax.sub)(column, y),
    "broadax added axis": lambda y, w: bx.broadcast_to(y, (N, 1), axes=0) - w,
    "broadax views": lambda column, y: (lambda a, b: (a - b).sum())(*bx.broadcast_views(column, y)),
    "optax labels": lambda x, labels: optax.softmax_cross_entropy_with_integer_labels(x, labels),
    "flax norms": lambda images: linen(
        nn.Sequential(
            [nn.LayerNorm(), nn.RMSNorm(), nn.GroupNorm(F), nn.InstanceNorm(), nn.BatchNorm(False)]
        ),
        images,
    ),
    "flax masks": lambda tokens: nn.combine_masks(
        nn.make_causal_mask(tokens), nn.make_attention_mask(tokens > 0, tokens > 0)
    ),
    "flax recurrent layer": lambda sequence: linen(nn.RNN(nn.LSTMCell(4)), sequence),
    "added axis, then a scale": lambda x, bias: x[:, None] * bias - x,
    "added axis, then centred": lambda x: x[:, None] - x.mean(0, keepdims=True) - x,
    "added axis, then a guard": lambda y, w: (lambda a: jnp.where(a == 0, 1.0, a))(y[:, None]) * w,
    "added axis, from ones_like": lambda y, w: (lambda a: jnp.ones_like(a) - a)(y[:, None]) * w,
    "added axis in an index": lambda y, labels: y[labels[:, None]] - y,
    "added axis from either branch": lambda y, w: (
        lax.cond(y[0] > 0, lambda: jnp.zeros((N, 1)), lambda: y[:, None]) - w
    ),
    "added axis in a while test": in_a_while_test,
    "added axis before a matmul": lambda sequence: sequence[:, None] @ sequence.mT,
    "matmul of a column and a row": lambda column, row: column @ row + jnp.outer(column, row),
    "one shared head": lambda masks, maps: masks @ jnp.stack([maps, maps], 1),
    "a product's outer product": lambda square, y, bias: (square @ y[:, None]) * bias,
    "a column and its own transpose": lambda column: column**2 - jnp.sin(column).T,
    "distances by a transpose": lambda x: (lambda n: n + n.T)((x**2).sum(1, keepdims=True)),
    "BFGS": lambda y: minimize(lambda v: (v**2).sum(), y, method="BFGS").x,
    "polyfit": lambda y, w: jnp.polyfit(y, w, 2, cov=True)[1],
    "a categorical sampler": lambda y: (y.cumsum() < jax.random.uniform(KEY, (N, 1))).sum(1),
    "samples for each mean": lambda y: y + 2 * jax.random.normal(KEY, (T, 1)),
    "centring columns": lambda square: (square - square.mean(0)) / square.std(0),
    "centring with keepdims": lambda square: square / square.sum(1, keepdims=True),
    "centring the transpose": lambda square: (square.T / square.sum(1)).T,
    "centring the last axes": lambda cube: cube - cube.mean(0) - cube.mean((0, 1)),
    "row sums meant for columns": lambda square: square / square.sum(1)[None],
    "scaling by degrees": scaled_by_degrees,
    "a diffusion map": diffusion_map,
    "the forward algorithm": forward_algorithm,
    "NumPy's ix_": lambda square: square[np.ix_(range(N), range(N))],
    "times and frequencies": lambda column, bias: jnp.sin(column * bias),
    "a column of labels against classes": lambda label_column: label_column == jnp.arange(F),
    "added axis, one-hot": lambda x, labels: x * jax.nn.one_hot(labels[:, None], F),
    "added axis, then a scatter": lambda y, labels, w: (
        jax.ops.segment_sum(y[:, None], labels, T) - w[:T]
    ),
    "reshape, then arithmetic": lambda y, w: jnp.clip(2 * y.reshape(-1, 1) + 1, 0, 1) - w,
    "added axis, then a temperature": lambda y, slope, w: y[:, None] / slope + w / slope,
    "a kernel with one length scale": lambda y, weight: y[:, None] / weight - y / weight,
    "an ensemble's pairs": lambda heads, x, y: jax.vmap(lambda h: (x @ h[:, 0])[:, None] - y)(
        heads
    ),
    "vmap over as many size-1 rows": lambda column, y: jax.vmap(lambda a: a - y)(column),
    "two vmaps over size-1 rows": lambda column, y: jax.vmap(
        lambda k: jax.vmap(lambda a: jnp.where(a > k, y, a - y))(column)
    )(column),
    "jacfwd of a slice times the whole": lambda y: jax.jacfwd(lambda v: v[:1] * v - v[-1:])(y),
    "vmap along axis 1, over size-1 rows": lambda row, y: jax.vmap(lambda a: a * y, 1)(row),
}

COLLAPSED = {
    "a mean": lambda y, w: (w - y[:, None]).mean(),
    "a library's loss": lambda y, w: optax.huber_loss(w, y.reshape(-1, 1)).mean(),
    "one axis at a time": lambda y, w: ((w - y[:, None]) ** 2).sum(1).mean(),
    "after a class axis": lambda x, labels: (x * jax.nn.one_hot(labels[:, None], F)).sum(-1).mean(),
    "weighted and flattened": lambda y, w: (jnp.abs(w - y[:, None]) * w).ravel().sum(),
    "a norm": lambda y, w: jnp.linalg.norm((w - y[:, None]).T),
    "an index": lambda x, labels: x[jnp.arange(N), labels[:, None]].mean(),
    "made in jit": lambda y, w: jax.jit(lambda a, b: a[:, None] - b)(y, w).mean(),
    "summed in jit": lambda y, w: jax.jit(lambda d: jax.nn.relu(d).sum())(y[:, None] - w),
    "in vmap": lambda vectors, y: jax.vmap(lambda v: (v - y[:, None]).mean())(vectors),
}
NOT_COLLAPSED = {
    "one array": lambda y, slope: jnp.exp(y[:, None] / slope - y / slope).mean(),
    "two lengths": lambda y, bias: (y[:, None] - bias).mean(),
    "one axis": lambda y, w: jnp.square((y[:, None] - w).mean(1)),
    "the nearest": lambda y, w: jnp.abs(y[:, None] - w).min(1).mean(),
    "a density": lambda y, w: jnp.log(jnp.exp(y[:, None] - w).mean(1)).mean(),
    "the diagonal": lambda y, w: jnp.diag(y[:, None] * w).sum(),
    "a transport plan": lambda y, w, square: (square * (y[:, None] - w) ** 2).sum(),
    "a ranking loss": lambda y, w: ((y[:, None] > y) * jax.nn.relu(w - w[:, None])).mean(),
    "a square layer norm": lambda square, y: layer_norm(square, y).mean(),
    "as many classes as labels": lambda labels: jax.nn.one_hot(labels, N).sum(),
    "nested vmap": lambda y, w: jax.vmap(lambda a: jax.vmap(lambda b: a - b)(w))(y).mean(),
}

# What the rule cannot tell apart. The docs list these; a test keeps the list true.
MISSED = {
    "an axis added on the wrong side": lambda square: square / square.sum(0)[:, None],
    "an array built twice": lambda square, y: (square * y) / (square * y).sum(1),
    "an axis added to the wrong operand": lambda y, w: y[:, None] - w,
    "an axis added for a slope": lambda w, slope, y: w[:, None] * slope - y,
    "a residual of two lengths": lambda column, bias: column - bias,
    "ones_like of a column": lambda column, y: jnp.ones_like(column) - y,
    "in vmap, with neither operand mapped and one rank": lambda column, row, y: jax.vmap(
        lambda k: k * (column - row)
    )(y),
}
FALSE_ALARMS = {
    "an axis added in NumPy": lambda y: np.arange(N)[:, None] * y,
    "row sums meant for columns": lambda square: (square + square.T) / square.sum(1),
    "distances by keepdims": lambda x: (x**2).sum(1, keepdims=True) + (x**2).sum(1) - 2 * x @ x.T,
    "an axis added before the call": lambda column, y: column * y,
    "a column that is scaled before it is meant to broadcast": lambda y, slope, w: (
        y.reshape(-1, 1) * slope - w
    ),
}
