"""A sharded function against the same function on the whole minibatch."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import parmod as pm
from parmod.graphs.sharding import exchanges
from parmod.graphs.sharding.learners import Assistant, Chief, ShardedCall
from parmod.graphs.sharding.program import Array
from parmod.graphs.sharding.stages import ProgramBuilder
from parmod.graphs.sharding.updates import program_for
from parmod.system.collectives import Collective
from parmod.utils.arithmetic import Arithmetic

ROWS = 12


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def images(x):
    return tf.reshape(x, (ROWS, 4, 3, 2))


def cubes(x):
    return tf.reshape(x, (ROWS, 2, 3, 2, 2))


def batch_norm(x):
    mean, variance = tf.nn.moments(x, [0, 1])
    return (x - mean) * tf.math.rsqrt(variance + 1e-3)


def twice(x):
    return tf.concat([x, tf.sin(x)], 0)


@tf.function
def nested(x):
    return tf.tanh(x) * tf.reduce_mean(x)


@tf.function(input_signature=[tf.TensorSpec((None, 4, 6))])
def for_any_size(x):
    return tf.tanh(x)


def noise(*shape):
    return tf.random.stateless_normal(shape, (1, 2))


@tf.custom_gradient
def halved_gradient(x):
    return tf.identity(x), lambda upstream: upstream / 2


def choices(x):
    return tf.argmax(x[:, :, 0], -1)


# Each takes [ROWS, 4, 6]. All of their ops, and those of their gradients, have rules.
SPLIT = {
    "elementwise": lambda x: tf.where(x > 0, tf.nn.softplus(x), tf.nn.elu(x)) * normal(4, 1) + normal(ROWS, 1, 6),
    "batch norm": batch_norm,
    "a sum over the rows": lambda x: tf.reduce_sum(x, 0, keepdims=True) * x,
    "reductions": lambda x: tf.reduce_max(x, 1) + tf.reduce_logsumexp(x, [-1])[:, :1] + tf.reduce_mean(x, 1),
    "softmax": lambda x: tf.nn.softmax(x, 1) + tf.nn.log_softmax(x),
    "cumsum and reverse": lambda x: tf.cumsum(x, 1) + tf.reverse(x, [-1]),
    "time first": lambda x: tf.reshape(tf.transpose(x, [1, 0, 2]), (-1, 6)) @ normal(6, 2),
    "joined and parted": lambda x: tf.multiply(*tf.split(batch_norm(twice(x)), 2)),
    "joined features": lambda x: tf.split(tf.concat([x, x * x], -1), [5, 7], -1)[1],
    "stacked": lambda x: tf.unstack(tf.stack([x, x * x]), axis=2)[1],
    "indexed": lambda x: x[:, None, 1, ::2] + x[..., 0][:, None, :3] + x[None][0, :, :1, 1:4],
    "padded": lambda x: tf.slice(tf.pad(x, [(0, 0), (1, 2), (0, 1)]), (0, 1, 0), (-1, 5, 4)),
    "the second half": lambda x: tf.slice(twice(x), (ROWS, 0, 0), (ROWS, 4, 6)),
    "tiled": lambda x: tf.tile(x[:, :1], (1, 3, 1)) * tf.broadcast_to(x[:, 1:2], (ROWS, 3, 6)),
    "products": lambda x: tf.matmul(x, x, transpose_b=True) @ normal(4, 4),
    "einsum": lambda x: tf.einsum("bij,bkj->ikb", x, x) + tf.einsum("...j,...j->...", x, x)[:, 0],
    "a covariance": lambda x: x[:, 0] @ tf.matmul(x[:, 1], x[:, 2], transpose_a=True),
    "one-hot": lambda x: tf.one_hot(choices(x), 4) * x[..., 1] + tf.transpose(tf.one_hot(choices(x), 4, axis=0)),
    "convolutions": lambda x: tf.nn.conv2d(tf.nn.bias_add(images(x), normal(2)), normal(2, 2, 2, 3), 2, "SAME"),
    "depthwise": lambda x: tf.nn.depthwise_conv2d(images(x), normal(2, 2, 2, 1), (1, 1, 1, 1), "VALID"),
    "in three dimensions": lambda x: tf.nn.conv3d(cubes(x), normal(2, 2, 1, 2, 3), (1,) * 5, "VALID"),
    "pooling": lambda x: tf.nn.max_pool2d(images(x), 2, 1, "SAME") + tf.nn.avg_pool2d(images(x), 2, 1, "SAME"),
    "cross-entropy": lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(choices(x), x[:, 0]),
    "a nested function": nested,
    "other floats": lambda x: tf.cast(batch_norm(tf.cast(x, tf.float64)), tf.float32) * tf.reduce_mean(x),
    "a custom gradient": lambda x: halved_gradient(x) * x,
    "dropout": lambda x: tf.nn.experimental.stateless_dropout(x, 0.5, (1, 2)),
}
# These mix rows in ways that no shard can do alone.
WHOLE = {
    "the largest row": lambda x: x - tf.reduce_max(x, 0),
    "along the rows": lambda x: tf.cumsum(x, 0) + tf.reverse(x, [0]) + tf.nn.softmax(x, 0),
    "neighbours": lambda x: x[1:] * x[:-1] + tf.roll(x, 1, 0)[1:] + x[0],
    "every other": lambda x: x[::2] + x[::-1][:6],
    "a shifted half": lambda x: tf.slice(twice(x), (3, 0, 0), (ROWS, 4, 6)) + tf.pad(x[:9], [(1, 2), (0, 0), (0, 0)]),
    "shifted by padding": lambda x: tf.pad(x, [(3, 9), (0, 0), (0, 0)]),
    "uneven parts": lambda x: tf.reduce_sum(tf.split(x, [5, 7])[1], 0) + tf.split(x, 3)[1],
    "all pairs": lambda x: tf.nn.log_softmax(tf.matmul(x[:, 0], x[:, 1], transpose_b=True)),
    "a diagonal": lambda x: tf.einsum("ii->i", tf.matmul(x[:, 0], x[:, 1], transpose_b=True)),
    "shuffled": lambda x: tf.gather(x, np.arange(ROWS) * 5 % ROWS) * x,
    "picked": lambda x: tf.gather(x, choices(x), batch_dims=1) + tf.gather(x, [1, 1], axis=1)[:, 0],
    "sorted": lambda x: tf.sort(x, 0) + tf.sort(x),
    "rows across rows": lambda x: tf.reshape(x, (9, 32)),
    "tiled rows": lambda x: tf.tile(x, (2, 1, 1)),
    "of a varying size": lambda x: tf.reduce_mean(tf.boolean_mask(x, x[:, 0, 0] > 0), 0),
    "an empty part": lambda x: tf.concat([x, x[..., 6:]], -1) * tf.split(x, [6, 0], -1)[0],
    "a function for any size": lambda x: tf.ensure_shape(for_any_size(x), x.shape) * x,
    "a loop with noise": lambda x: tf.scan(
        lambda state, row: tf.tanh(state + row) * noise(6), tf.transpose(x, (1, 0, 2))
    ),
    "a loop": lambda x: tf.scan(lambda state, row: tf.tanh(state + row), tf.transpose(x, (1, 0, 2))),
    "a branch": lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: tf.sin(x), lambda: batch_norm(x)),
}


def with_gradient(function):
    def run(rows, scale):
        with tf.GradientTape() as tape:
            tape.watch(scale)
            result = function(rows * scale)
            loss = tf.reduce_mean(tf.sin(result))
        return result, tape.gradient(loss, scale)

    return run


def assert_same_when_sharded(function, shards, *, jit=False):
    arguments = normal(ROWS, 4, 6), normal(1, 4, 6)
    expected = pm.compiled(with_gradient(function), jit=jit)(*arguments)
    with Arithmetic(chief=Chief(shards)):
        found = pm.compiled(with_gradient(function), jit=jit, sharded=True)(*arguments)
    for ours, whole in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, whole, rtol=1e-4, atol=2e-5 * np.abs(whole).max())


@pytest.mark.parametrize("name", SPLIT | WHOLE)
def test_results_and_gradients(name):
    assert_same_when_sharded((SPLIT | WHOLE)[name], 4)


@pytest.mark.parametrize("name", ["joined and parted", "a loop", "a branch"])
def test_in_xla_too(name):
    assert_same_when_sharded((SPLIT | WHOLE)[name], 3, jit=True)


def test_with_a_loops_gradient_all_of_it_leaves_xla():
    """Or two stages would draw different numbers from one seed."""

    def function(x):
        return batch_norm(tf.transpose(WHOLE["a loop with noise"](x), (1, 0, 2)) * x) * noise(6)

    arguments = normal(ROWS, 4, 6), normal(1, 4, 6)
    with Arithmetic(chief=Chief(2)):
        _, found = pm.compiled(with_gradient(function), sharded=True)(*arguments)
    _, expected = with_gradient(function)(*map(tf.constant, arguments))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_check_whose_result_is_unused_still_runs():
    def checked(x):
        tf.debugging.check_numerics(x, "a bad row")
        return x + 1

    with Arithmetic(chief=Chief(2)), pytest.raises(tf.errors.InvalidArgumentError, match="a bad row"):
        pm.compiled(checked, jit=False, sharded=True)(np.array([[1.0], [np.nan]]))


def test_writes_to_a_variable_keep_their_order():
    table = tf.Variable(np.zeros((3, 2), np.float32))

    def write_and_read(rows):
        before = tf.gather_nd(table, [[1]])
        table.scatter_nd_update([[1]], [tf.reduce_sum(rows, 0)])
        table.assign_add(tf.ones((3, 2)))
        return before, rows * table[1]

    with Arithmetic(chief=Chief(2)):
        before, result = pm.compiled(write_and_read, jit=False, sharded=True)(np.array([[1.0, 2.0], [3.0, 4.0]]))
    assert (before.tolist(), result.tolist()) == ([[0, 0]], [[5, 14], [15, 28]])


def test_no_steps():
    with Arithmetic(chief=Chief(2)):
        assert stepping(lambda w, x: w * x, loop=True)(np.zeros((0, 4, 3))).shape == (0,)


@pytest.mark.parametrize("name", SPLIT)
def test_the_rows_stay_on_their_shards(name):
    specs = tf.TensorSpec((ROWS, 4, 6)), tf.TensorSpec((1, 4, 6))
    gradient = tf.function(lambda *given: with_gradient(SPLIT[name])(*given)[1], autograph=False)
    builder = ProgramBuilder(4, lambda _: None, jit=False)
    builder.build(gradient.get_concrete_function(*specs), [True, False])
    assert not builder.unsplit_ops and not any(exchange.joins for exchange in builder.exchanges)


def random_chain(seed):
    """Ops that move the rows to other axes, mix them with others, and reduce over any."""
    draw = np.random.default_rng(seed)

    def axis(x):
        return int(draw.integers(len(x.shape)))

    def reshape(x):
        sizes, rest = [], x.shape.num_elements()
        for _ in range(draw.integers(3)):
            sizes.append(int(draw.choice([size for size in range(1, 25) if rest % size == 0])))
            rest //= sizes[-1]
        return tf.reshape(x, [*sizes, rest])

    def cut(x):
        begin = [int(draw.choice([0, 0, size // 2, size // 4])) for size in x.shape]
        return tf.slice(
            x,
            begin,
            [max(size // int(draw.choice([1, 2])) - start, 1) for size, start in zip(x.shape, begin, strict=True)],
        )

    def split(x):
        along = axis(x)
        return tf.multiply(*tf.split(x, 2, along)) if x.shape[along] % 2 == 0 else x

    steps = [
        reshape,
        cut,
        split,
        lambda x: tf.transpose(x, draw.permutation(len(x.shape))),
        lambda x: tf.concat([x, tf.cos(x)], axis(x)),
        lambda x: tf.stack([x, tf.tanh(x)], axis(x)) if len(x.shape) < 4 else x,
        lambda x: x - tf.reduce_mean(tf.sin(x), axis(x), keepdims=True),
        lambda x: tf.tanh(tf.tensordot(x, normal(x.shape[along := axis(x)], 4), [[along], [0]])),
        lambda x: x * normal(*x.shape),
    ]

    def chain(x):
        draw.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        for _ in range(5):
            x = steps[draw.integers(len(steps))](x)
        return x

    return chain


@pytest.mark.parametrize("seed", range(30))
def test_random_chains_of_ops(seed):
    chain, arguments = with_gradient(random_chain(seed)), (normal(ROWS, 4, 6), normal(1, 4, 6))
    concrete = tf.function(chain, autograph=False).get_concrete_function(
        *map(tf.TensorSpec.from_tensor, map(tf.constant, arguments))
    )
    shards = (2, 3, 4, 6)[seed % 4]
    program = program_for(concrete, "chain", shards, jit=False, follows_precision=False)
    found = ShardedCall(Chief(shards), concrete, program, 0)(list(arguments))
    for ours, whole in zip(found, concrete(*map(tf.constant, arguments)), strict=True):
        np.testing.assert_allclose(ours, whole, rtol=1e-4, atol=1e-5)


class Regression:
    """With everything that makes one row's loss depend on the others, or on a step before."""

    def __init__(self, jit):
        keras.utils.set_random_seed(0)
        layers = keras.layers
        self.embedding = layers.Embedding(5, 3)
        self.net = keras.Sequential(
            [
                layers.Dense(8, use_bias=False),
                layers.BatchNormalization(),
                layers.Dropout(0.3),
                layers.LayerNormalization(),
                layers.Dense(1),
            ]
        )
        self.net(tf.concat([normal(1, 4), self.embedding(np.zeros(1, int))], -1))
        self.optimizer = pm.Adam([*self.net.trainable_variables, *self.embedding.trainable_variables], epsilon=1.0)
        self.step = pm.compiled(self.step, loop=True, jit=jit)

    def step(self, batch):
        def learn():
            with tf.GradientTape() as tape:
                inputs = tf.concat([batch["x"], self.embedding(batch["kind"])], -1)
                errors = self.net(inputs, training=True)[:, 0] - batch["y"]
                loss = tf.reduce_sum(tf.square(errors)) / 10
            self.optimizer.minimize(tape, loss, 0.1)
            return errors

        return learn() + tf.cond(self.optimizer.iterations % 2 == 0, learn, lambda: batch["y"])

    def train(self):
        errors = self.step(
            {"x": normal(4, ROWS, 4), "kind": np.arange(4 * ROWS).reshape(4, -1) % 5, "y": normal(4, ROWS)}
        )
        return [errors, *(variable.numpy() for variable in (*self.net.variables, *self.optimizer.momentums))]


@pytest.mark.parametrize("jit", [False, True])
def test_an_update_with_batch_norm_dropout_and_a_branch(jit, caplog):
    expected = Regression(jit).train()
    with Arithmetic(chief=Chief(4)), caplog.at_level(logging.INFO, "parmod"):
        found = Regression(jit).train()
    for ours, whole in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, whole, rtol=1e-4, atol=1e-5)
    assert "A step of Regression.step sends" in caplog.text and "on all rows" not in caplog.text


def stepping(loss_of, **options):
    weight = tf.Variable(normal(3))
    optimizer = pm.Adam([weight])

    @pm.compiled(jit=False, **options)
    def step(*arguments):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(loss_of(weight, *arguments))
        optimizer.minimize(tape, loss, 0.1)
        return loss

    return step


@pytest.mark.parametrize(
    ("loss_of", "arguments", "cause"),
    [
        (lambda w, x: w * x, [normal(10, 3)], "minibatches of 10 rows, which shards=4 does not divide"),
        (lambda w: w, [], "no minibatch is among its arguments"),
        (lambda w, x: w * x[0], [normal(4, 8, 3)], "its rows meet in the op StridedSlice"),
        (lambda w, x: w * tf.numpy_function(np.sin, [x], tf.float32), [normal(8, 3)], "it calls Python"),
    ],
)
def test_an_update_that_cannot_be_sharded_says_why(loss_of, arguments, cause):
    with Arithmetic(chief=Chief(4)):
        with pytest.raises(pm.UsageError, match=cause):
            stepping(loss_of)(*arguments)
        assert np.isfinite(stepping(loss_of, sharded=False)(*arguments))


class Threads(Collective):
    """Learners as threads, which count the bytes that they receive."""

    def __init__(self, rank, board, barrier):
        super().__init__(rank, barrier.parties)
        self._board, self._barrier, self.received = board, barrier, 0

    def _from_each(self, mine, pick):
        self._board[self.rank] = mine
        self._barrier.wait()
        result = np.concatenate([pick(self._board[rank]).view(np.uint8).ravel() for rank in range(self.size)])
        self._barrier.wait()
        self.received += result.nbytes
        return result

    def all_to_all(self, rows):
        return self._from_each(rows, lambda theirs: theirs[self.rank])

    def all_gather(self, array):
        return self._from_each(array, lambda theirs: theirs)

    def broadcast(self, message):
        return self._from_each(np.frombuffer(message, np.uint8), lambda theirs: theirs).tobytes()


def test_an_assistant_gets_only_what_has_changed_and_keeps_only_what_is_used():
    class Scaling:
        def __init__(self):
            self.scale, self.offset = (
                tf.Variable(np.ones(10_000, np.float32)),
                tf.constant(np.zeros(10_000, np.float32)),
            )

        @pm.compiled(jit=False, sharded=True)
        def apply(self, rows):
            return tf.reduce_sum(rows * self.scale + self.offset, 1)

    barrier, board, scaling = threading.Barrier(2, timeout=60), {}, Scaling()
    chief, link = Chief(2), Threads(1, board, barrier)
    chief.connect(Threads(0, board, barrier))
    assistant = Assistant(2, link, {"cpu": "cpu"})

    def call():
        link.received = 0
        with ThreadPoolExecutor(1) as pool, Arithmetic(chief=chief):
            pool.submit(assistant.run_next_call)
            return (scaling.apply(np.ones((2, 1))) / 10_000).tolist(), link.received // 40_000

    assert [call(), call()] == [([1, 1], 2), ([1, 1], 0)]
    scaling.scale.assign_add(np.ones(10_000, np.float32))
    assert call() == ([2, 2], 1)
    for offset in (1, 2, 3):
        scaling.offset = tf.constant(np.full(10_000, offset, np.float32))
        assert call() == ([2 + offset] * 2, 1)
    assert (len(assistant._programs), len(assistant._copies)) == (1, 2)
    longer = tf.concat([tf.ones(10_000), tf.fill([4_000], 6.0)], 0)  # its slices share its memory, and overlap
    for start, expected in ((0, 4), (4_000, 6)):
        scaling.scale.assign(longer[start : start + 10_000])
        assert call() == ([expected] * 2, 1)


def summed_by(learners, terms):
    specs, barrier, board = [Array(0, np.shape(x), np.float32) for x in terms[0]], threading.Barrier(learners), {}
    links, count = [Threads(rank, board, barrier) for rank in range(learners)], len(terms) // learners

    def sum_on(link):
        blocks = [[] for _ in specs]
        for number, arrays in enumerate(terms[link.rank * count :][:count]):
            for sums, array in zip(blocks, arrays, strict=True):
                exchanges.add_term(sums, array, number, count)
        return exchanges.summed(blocks, specs, link)

    with ThreadPoolExecutor(learners) as pool:
        return list(pool.map(sum_on, links)), max(link.received for link in links)


@pytest.mark.parametrize("shards", [4, 6, 12, 15])
def test_a_sum_has_the_same_bits_for_any_number_of_learners(shards):
    rng = np.random.default_rng(shards)
    terms = [
        [np.float32(rng.standard_normal(shape) * 10.0 ** rng.integers(6)) for shape in [(), (33, 5)]]
        for _ in range(shards)
    ]
    sums = [
        total for learners in range(1, shards + 1) if shards % learners == 0 for total in summed_by(learners, terms)[0]
    ]
    assert len({b"".join(part.tobytes() for part in total) for total in sums}) == 1
    np.testing.assert_allclose(sums[0][1], np.sum([term[1] for term in terms], 0, np.float64), atol=0.1)


def test_the_order_of_a_sum_is_pairwise():
    terms = [[np.float32(term)] for term in (1e8, 1, -1e8, 1)]  # from left to right they give 1
    assert summed_by(2, terms)[0][0] == [0]


def test_a_learner_keeps_few_terms_of_many_shards():
    sums, most = [], 0
    for number in range(128):
        exchanges.add_term(sums, np.float32(number), number, 128)
        most = max(most, len(sums))
    assert (sums, most) == ([127 * 64], 7)


def test_a_learner_receives_twice_the_gradient_however_many_there_are():
    gradient = np.ones(32_768, np.float32)
    assert {summed_by(learners, [[gradient]] * 32)[1] for learners in (2, 8, 32)} == {2 * gradient.nbytes}
