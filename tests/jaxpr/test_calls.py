"""A function under `precise` takes and gives what it would without it."""

import collections
import dataclasses
import enum
import functools
import threading
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import broadax as bx
from tests.precision.cases import BIAS, TERMS, add, through

pytestmark = pytest.mark.usefixtures("default_promotion")

X = jnp.ones(3)


@dataclasses.dataclass
class Box:
    k: Any


@dataclasses.dataclass(frozen=True)
class Frozen:
    k: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tree:
    k: Any


def test_any_arguments_and_results():
    @bx.precise
    def step(params, *, x, name, train=True):
        """Documented."""
        return {"y": params["w"] * x if train else None, "name": name, "shape": x.shape}

    got = step({"w": X}, x=np.arange(3.0), name="a")
    assert (got["y"].tolist(), got["name"], got["shape"]) == ([0, 1, 2], "a", (3,))
    assert step({"w": X}, x=X, name="b", train=False) == {"y": None, "name": "b", "shape": (3,)}
    assert (step.__name__, step.__doc__) == ("step", "Documented.")


@pytest.mark.parametrize("box", [lambda k: SimpleNamespace(k=k), Box, Frozen, Tree])
@pytest.mark.parametrize(
    "pair",
    [
        (0.0, -0.0),
        (1, 1.0),
        (1, True),
        (0j, -0j),
        (np.int32(1), np.int8(1)),
        (jnp.ones(2), jnp.ones(4)),
        (np.ones(2), np.zeros(2)),
    ],
    ids=str,
)
def test_values_that_compare_equal_get_their_own_results(box, pair):
    def fn(x, box):
        return jnp.asarray(box.k)

    wrapped = bx.precise(fn)
    for k in pair:
        assert repr(wrapped(X, box(k))) == repr(fn(X, box(k)))


@pytest.mark.parametrize("hold", [lambda box: box, Frozen, Tree, lambda box: Frozen((box,))])
def test_an_argument_that_changed_is_read_again(hold):
    box = Box(1)
    argument, fn = hold(box), bx.precise(lambda x, _: x * box.k)
    fn(X, argument)
    box.k = 2
    assert fn(X, argument)[0] == 2


def test_what_a_function_is_bound_to_is_read_again():
    class Trainer:
        lr = 1

        def __call__(self, x):
            return x * self.lr

        step = bx.precise(__call__)

    trainer = Trainer()
    partial = functools.partial(Trainer.__call__, trainer)
    for fn in (trainer.step, *map(bx.precise, (trainer, trainer.__call__, partial))):
        fn(X)
        trainer.lr += 1
        assert fn(X)[0] == trainer.lr


def test_a_tracer_inside_an_object():
    fn = bx.precise(lambda x, box: (x * box.k).sum())
    two = jnp.array(2.0)
    assert fn(X, Box(two)) == 6
    assert jax.grad(lambda y: fn(X, Box(y)))(two) == 3
    assert jax.vmap(lambda y: fn(X, Frozen(y)))(jnp.arange(2.0)).tolist() == [0, 3]


def test_nothing_is_copied():
    box = Box(threading.Lock())
    assert bx.precise(lambda x, box: (x, box))(X, box)[1] is box
    assert bx.precise(lambda x, c: c.xp.sum(x))(X, SimpleNamespace(xp=jnp)) == 3


def test_numpy_sizes_and_text_are_static():
    fn = bx.precise(lambda n, names: (jnp.zeros(n), names[0]))
    for n, name in (2, "a"), (3, "b"):
        zeros, first = fn(np.int64(n), np.array([name, "c"]))
        assert (zeros.shape, first) == ((n,), name)


@pytest.mark.parametrize("box", [Box, Frozen, lambda k: SimpleNamespace(k={"deep": [Box(k)]})])
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
def test_a_result_that_would_leak_a_tracer_is_refused(box, jit):
    with pytest.raises(TypeError, match=r"precise cannot return .* no pytree"):
        jit(lambda x: bx.precise(lambda x: box(2 * x))(x) and None)(X)
    assert bx.precise(lambda x: (x, box(2)))(X)[1] == box(2)


@pytest.mark.parametrize("start", [0, jnp.zeros((), int)], ids=["int", "array"])
@pytest.mark.parametrize("mapping", [dict, collections.OrderedDict])
def test_writes_into_dicts_and_lists_are_kept(start, mapping):
    @bx.precise
    def fn(state, x):
        state["step"] += 1
        state["inner"]["log"].append(x.sum())
        state["last"] = x

    log = []
    state = mapping(step=start, inner={"log": log})
    fn(state, X), fn(state, 2 * X)
    assert (state["step"], log, state["last"][0]) == (2, [3, 6], 2)


def test_a_dict_that_is_returned_is_a_result():
    def fn(state):
        state["x"] += 1
        return state

    state = {"x": X}
    assert (bx.precise(fn)(state)["x"][0], state["x"][0]) == (2, 1)


def test_a_write_into_a_dict_that_is_given_twice_is_refused():
    def fn(a, b):
        a["x"] += 1
        return b["x"]

    state, wrapped = {"x": X}, bx.precise(fn)
    assert wrapped({"x": X}, {"x": X})[0] == 1
    with pytest.raises(ValueError, match="dict that appears twice"):
        wrapped(state, state)


@pytest.mark.parametrize("new", [lambda k: k + 1, lambda k: 7])
def test_writes_into_other_pytrees_are_refused(new):
    def fn(tree):
        tree.k = new(tree.k)

    with pytest.raises(ValueError, match=r"precise would lose .* args\[0\]\.k"):
        bx.precise(fn)(Tree(X))


def test_a_counter_in_an_object_counts():
    def fn(box, x):
        box.k += 1

    box, wrapped = Box(0), bx.precise(fn)
    wrapped(box, X), wrapped(box, X)
    assert box.k == 2


@pytest.mark.parametrize("wrap", [bx.fast, bx.precise])
def test_donation_is_warned_of_inside_and_works_outside(wrap):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    with pytest.warns(UserWarning, match=rf"cannot donate.*jax.jit\(bx.{wrap.__name__}"):
        wrap(step)(X + 0)
    x, y = X + 0, X + 0
    jax.jit(wrap(step), donate_argnums=0)(x)
    wrap(lambda y, _: step(y))(y, Box(1))  # which is not compiled as a whole
    assert x.is_deleted()
    assert y.is_deleted()


PLAIN = (1, "a", None, 0.5, jnp.bfloat16, jax.nn.relu, Frozen((2, enum.Flag("F", "a").a)))


def test_plain_values_are_traced_once():
    traces = []
    fn = bx.precise(lambda x, *plain: traces.append(x.shape))
    fn(X, *PLAIN), fn(X + 1, *PLAIN), fn(X[:2], *PLAIN)
    assert traces == [(3,), (2,)]


@pytest.mark.parametrize("other", [1, Box(1)])
def test_a_second_call_compiles_nothing(other, caplog):
    gradient = jax.jit(through(add))
    fn = bx.precise(lambda other: gradient(BIAS, TERMS))
    with jax.log_compiles():
        fn(other)
        assert "Compiling" in caplog.text
        caplog.clear()
        fn(other)
    assert "Compiling" not in caplog.text


SCALE = 1.0
WRAPPERS = pytest.mark.parametrize("wrap", [bx.fast, bx.precise])


def settled(fn, *args):
    """The result of a call that comes after several like it."""
    return [fn(*args) for _ in range(4)][-1]


class Model:
    shift = 0.0

    def __init__(self):
        self.weights, self.table, self.box = jnp.ones(3), np.ones(3, "f4"), Box([1.0])

    def scaled(self, x):
        return x * SCALE

    def loss(self, x):
        terms = jax.nn.relu(self.scaled(x) * self.weights * self.table * self.box.k[0])
        return terms.sum() + self.shift


@WRAPPERS
def test_a_method_is_not_traced_again_while_its_object_stays_the_same(wrap, capsys):
    class Loud(Model):
        def loss(self, x):
            print("traced")
            return super().loss(x)

    fn = wrap(Loud().loss)
    assert [fn(X * i) for i in range(9)] == list(range(0, 27, 3))
    assert capsys.readouterr().out.split() == ["traced"] * 2


CHANGES = {
    "an array": lambda model, patch: setattr(model, "weights", 2 * X),
    "in a NumPy array": lambda model, patch: model.table.fill(2),
    "deep inside": lambda model, patch: model.box.k.insert(0, 2.0),
    "the class": lambda model, patch: patch.setattr(Model, "shift", 3.0),
    "a method": lambda model, patch: patch.setattr(Model, "scaled", lambda self, x: 2 * x),
    "a global": lambda model, patch: patch.setitem(globals(), "SCALE", 2.0),
}


@WRAPPERS
@pytest.mark.parametrize("change", CHANGES)
def test_a_late_change_is_seen(wrap, change, monkeypatch):
    model = Model()
    fns = wrap(model.loss), functools.partial(wrap(Model.loss), model)
    assert [settled(fn, X) for fn in fns] == [3, 3]
    CHANGES[change](model, monkeypatch)
    assert [fn(X) for fn in fns] == [6, 6]


@dataclasses.dataclass(slots=True)
class Slotted:
    k: Any


@pytest.mark.parametrize(
    "box", [Slotted(bytearray(1)), Slotted([0]), Box(bytearray(1)), Box(np.zeros(2**20, "f4"))]
)
def test_a_change_that_is_hard_to_read_is_seen(box):
    fn = bx.fast(lambda x, box: x + box.k[0])
    settled(fn, X, box)
    box.k[0] = 1
    assert fn(X, box)[0] == 2


def test_an_object_that_refuses_to_be_looked_at():
    class Touchy:
        def __getattribute__(self, name):
            raise KeyError(name)

    assert settled(bx.fast(lambda x, box: x + 1), X, Box(Touchy()))[0] == 2


def test_a_change_in_a_float64_array_is_seen():
    fn, box = bx.fast(lambda x, box: x + box.k), Box(np.zeros(3))
    settled(fn, X, box)
    box.k.fill(1)
    assert fn(X, box)[0] == 2


def test_what_differs_from_call_to_call_stays_so():
    noisy = bx.fast(lambda x, _: x * np.random.rand())
    box = Box(False)
    assert len({float(noisy(X, box)[0]) for _ in range(6)}) == 6
    marks = bx.fast(lambda box: setattr(box, "k", True))
    for _ in range(6):
        box.k = False
        marks(box)
        assert box.k


def test_a_late_change_of_types_or_settings_is_seen():
    fn, box = bx.fast(lambda x, _: x + jnp.ones(1)), Box(1)
    settled(fn, X, box)
    assert settled(fn, X[:2], box).shape == (2,)
    with jax.enable_x64():
        assert fn(X[:2], box).dtype == np.float64


def test_a_method_keeps_its_derivative():
    model = Model()
    assert settled(jax.grad(bx.fast(model.loss)), X.at[0].set(0)).tolist() == [0, 1, 1]


def test_new_weights_compile_nothing(caplog):
    model = Model()
    fn = bx.fast(model.loss)
    fn(X)
    model.weights = X + 1
    with jax.log_compiles():
        assert fn(X) == 6
    assert "Compiling" not in caplog.text


def test_runs_that_differ_in_a_constant_or_a_callback_are_told_apart():
    def fn(x, box):
        k = box.k
        table = jax.jit(lambda x: x * np.full(3, k, np.float32))
        return table(x)[0], jax.pure_callback(lambda x: x * k, x, x)[0]

    wrapped = bx.fast(fn)
    assert [wrapped(X, Box(k)) for k in (1, 2)] == [(1, 1), (2, 2)]
