"""A digest of each program that `fast` lowers, to show that a change to it has changed no plan.

Run it in two checkouts, and compare the outputs. Nothing is run, and little is compiled.
"""

import argparse
import hashlib
import io
import logging
import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import broadax as bx
from broadax._tiling.ir import verifier

from . import idioms, matmuls, models, pairwise, random_pairs

jax.config.update("jax_num_cpu_devices", 4)

from tests.oracles import AUTO, EXPLICIT, put  # noqa: E402  (which starts the backend)
from tests.tiling import cases, heads, larger, programs  # noqa: E402

PLATFORMS = "cpu", "cuda"


def arrays(*shapes, dtype=np.float32):
    return [jax.ShapeDtypeStruct(x, dtype) for x in shapes]


def on_either_side(name, loss, args, fast=bx.fast):
    yield f"{name}, fast(grad)", fast(jax.value_and_grad(loss, (0, 1)[: len(args)])), args
    yield f"{name}, grad(fast)", jax.value_and_grad(fast(loss), (0, 1)[: len(args)]), args


def of_the_benchmarks():
    for scale in 1, 100:
        for name, problem in (pairwise.problems(scale) | pairwise.UNSUITED).items():
            fn, args = partial(problem.fn, jnp), arrays(*problem.shapes)
            yield f"{name} x{scale}", bx.fast(fn), args
            yield from on_either_side(f"{name} x{scale}", pairwise.loss_of(fn), args)
    for name, _, fn in idioms.programs():
        yield name, fn, idioms.types(name, 40_000)
    for name, (fn, *shapes) in matmuls.LARGE.items():
        args = [jax.ShapeDtypeStruct(x, np.float32 if len(x) > 1 else np.int32) for x in shapes]
        yield name, bx.fast(fn), args
    for model in models.mlp, models.cnn, models.transformer:
        loss, args = model(jnp.float32)
        yield model.__name__, bx.fast(jax.grad(loss)), args
    for head in heads.HEADS:
        for tokens in 4096, 32_768:
            args = arrays((4, tokens // 4, 2048), (131_072, 2048), dtype=jnp.bfloat16)
            args += arrays((4, tokens // 4), dtype=np.int32)
            yield from on_either_side(f"head {head.__name__} {tokens}", head, args)
    for loss in heads.CONTRASTIVE:
        yield from on_either_side(loss.__name__, loss, arrays(*[(32_768, 512)] * 2))
    for name, fn in cases.PROGRAMS.items():
        args = arrays((53, 3), (47, 3))
        yield from on_either_side(f"case {name}", cases.loss_of(fn), args, cases.tiled)


def at_random(count):
    for seed in range(count):
        _, program, args = random_pairs.problem(seed)
        yield f"pairs {seed}", program(bx.fast), args
        fast = partial(bx.fast, max_bytes=[64, 300, 600, 1500][seed % 4])
        args = programs.arguments(seed, np.float32)
        yield f"program {seed}", larger.under_fast("gradient", seed, fast), args
        if seed % 4 == 0:
            kind = list(larger.KINDS)[seed // 4 % len(larger.KINDS)]
            args = arrays(*larger.shapes(seed // 16, 10))
            yield f"{kind} {seed}", larger.under_fast(kind, seed // 4, bx.fast), args


def on_meshes(count):
    for seed in range(count // 4):
        placed = zip(programs.arguments(seed, np.float32, True), programs.specs(seed), strict=True)
        fn = bx.fast(larger.as_stock("gradient", seed), max_bytes=300)
        yield f"automatic mesh {seed}", fn, [put(x, AUTO, *spec) for x, spec in placed]
    for i, (mesh, more) in enumerate([(AUTO, ["softmax both ways", "by matmuls"]), (EXPLICIT, [])]):
        for name in "density", "Chamfer", "both axes", "forces", *more:
            args = [put(np.ones((n, 3), np.float32), mesh, x) for n, x in ((52, "a"), (48, "b"))]
            loss = cases.loss_of(cases.PROGRAMS[name])
            yield from on_either_side(
                f"mesh {i} {name}", loss, args, partial(bx.fast, max_bytes=400)
            )


def text_of(fn, args, platform):
    """On an automatic mesh the loops are chosen while XLA compiles."""
    try:
        lowered = jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,))
    except jax.errors.JAXTypeError as error:
        return type(error).__name__
    text = lowered.as_text()
    if "broadax_tiles" in text and platform == "cpu":
        text = lowered.compile({"xla_backend_optimization_level": 0}).as_text()
        return "\n".join(sorted(re.findall(r"= (\S+ [\w-]+)\(", text)))
    return re.sub(r'backend_config = "[0-9a-f]{32}', "", text)


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the programs with these names")
    parser.add_argument("--count", type=int, default=100, help="how many seeds of each kind")
    parser.add_argument("--every", type=int, default=1, help="take one program in so many")
    parser.add_argument("--texts", type=Path, help="write each program into this folder")
    options = parser.parse_args()
    verifier.ENABLED = True
    logger, told = logging.getLogger("broadax.fast"), logging.StreamHandler()
    logger.addHandler(told)
    logger.propagate = False
    every = [*of_the_benchmarks(), *at_random(options.count), *on_meshes(options.count)]
    for number, (name, fn, args) in list(enumerate(every))[:: options.every]:
        for platform in PLATFORMS if name in options.names or not options.names else ():
            # A run takes a shorter way while nobody listens, so the programs take turns.
            logger.setLevel(logging.INFO if number % 2 else logging.WARNING)
            told.setStream(stream := io.StringIO())
            with jax.enable_x64(getattr(args[0], "dtype", None) == np.float64):
                text = text_of(fn, args, platform)
            reasons = re.sub(r"\S+\.py:\d+,? ?", "", stream.getvalue())
            reasons = "\n".join(sorted(reasons.splitlines()))
            print(f"{digest(text)} {digest(reasons)} {platform:4} {name}", flush=True)
            if options.texts:
                (options.texts / f"{name} {platform}").write_text(f"{reasons}\n{text}")
        if number % 20 == 0:
            jax.clear_caches()


if __name__ == "__main__":
    main()
