"""Rewritten products and packed slots against NumPy and the plain code, and the settings that choose them."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import parmod as pm
from parmod.graphs import canonical, matmuls
from parmod.graphs.adam import Adam, PackedAdam
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.system import machine
from parmod.utils.arithmetic import Arithmetic, in_force
from tests.support.jobs import small_job
from tests.support.modules import Linear
from tests.support.open_agents import tiny_job

# Rows, depth and columns: narrow, a small batch, one column, and one that is large on every axis.
SIZES = [(40, 100, 3), (20, 8, 24), (40, 100, 1), (33, 70, 35)]
FLIPS = [(left, right) for left in (False, True) for right in (False, True)]


def all_products(pairs):
    flips = FLIPS * len(SIZES)
    return [tf.matmul(*pair, *own) for pair, own in zip(pairs, flips, strict=True)]


def rounded(matrix):
    return matrix.astype(ml_dtypes.bfloat16).astype(np.float64)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_each_layout_of_a_product_gives_numpys_result(precision):
    rng, pairs, expected = np.random.default_rng(0), [], []
    for rows, depth, columns in SIZES:
        for flips_left, flips_right in FLIPS:
            left, right = rng.standard_normal((rows, depth), "f"), rng.standard_normal((depth, columns), "f")
            pairs.append((left.T if flips_left else left, right.T if flips_right else right))
            is_rounded = precision == "bfloat16" and rows == 33
            expected.append(rounded(left) @ rounded(right) if is_rounded else np.float64(left) @ right)
    with Arithmetic(precision):
        results = pm.compiled(all_products)(pairs)
    for result, want in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, want, atol=3e-5)  # bfloat16's own error is a thousand times that


@pytest.mark.parametrize(("on_gpu", "transposes"), [(True, 0), (False, 3)])
def test_a_gradient_inside_a_loop_is_rewritten_for_a_cpu(on_gpu, transposes):
    kernels_of_layers = [tf.Variable(tf.ones(shape)) for shape in [(20, 24), (24, 2)]]

    def step(index, x):
        with tf.GradientTape() as tape:
            loss = x @ kernels_of_layers[0] @ kernels_of_layers[1]
        return index + 1, x + sum(map(tf.reduce_sum, tape.gradient(loss, kernels_of_layers)))

    loop = tf.function(lambda x: tf.while_loop(lambda index, _: index < 2, step, (0, x)), autograph=False)
    concrete = loop.get_concrete_function(tf.TensorSpec((8, 20)))
    _, functions = canonical.definitions(concrete, lambda part: matmuls.rewrite(part, Arithmetic(), on_gpu=on_gpu))
    assert sum(node.op == "Transpose" for own in functions.values() for node in own.node_def) == transposes


def test_packed_slots_hold_what_plain_ones_do_with_frozen_and_added_variables():
    def trained(kind):
        rng = np.random.default_rng(0)
        module = pm.ParallelModule("m")
        module.parts = [tf.Module() for _ in range(5)]
        for part, shape in zip(module.parts, [(3, 2), (), (100, 100), (4,), (2,)], strict=True):
            part.w = tf.Variable(np.float32(rng.standard_normal(shape)))
        variables = pm.modules.networks.learnable(module.parts)
        module.adam = kind(variables[:4], max_grad_norm=50.0)
        module.adam._take(variables[4:])
        for step in range(4):
            module.parts[1].trainable = step != 2
            with tf.GradientTape() as tape:
                loss = sum(tf.reduce_sum(own**4) for own in variables)
            module.adam.minimize(tape, loss, 0.1)
        return module

    plain, packed = trained(Adam), trained(PackedAdam)
    expected, actual = (
        {path: own for path, own in module.get_global_params()[1].items() if "rng" not in path}
        for module in (plain, packed)
    )
    assert list(expected) == list(actual)
    for path, value in expected.items():
        np.testing.assert_allclose(actual[path], value, rtol=2e-5, atol=1e-6, strict=True)
    packed.set_global_params({path: value * 2 for path, value in expected.items() if "adam/" in path}, "adam")
    for ours, theirs in zip(packed.adam.velocities, plain.adam.velocities, strict=True):
        np.testing.assert_array_equal(tf.identity(ours), theirs * 2)


@pytest.mark.slow
def test_bfloat16_changes_the_weights_resumes_exactly_and_stays_with_the_job(cli, caplog, monkeypatch):
    job = tiny_job("dqn", hidden=[32, 32], batch_size=32, explore_steps=40)
    monkeypatch.setattr(machine, "has_bfloat16", lambda device: True)
    unbroken = job.run("unbroken", precision="bfloat16")
    assert "bfloat16" not in caplog.text
    monkeypatch.setattr(machine, "has_bfloat16", lambda device: False)
    job.run("untold", precision="bfloat16", steps=20)
    assert "no bfloat16 instructions" in caplog.text
    assert cli("resume", "untold", "--steps", 60, job=job)[0] == 0
    untold = JobFolder("untold").summary()
    assert untold.exact and untold.resumed_from == [20]
    assert untold.digest == unbroken.digest != job.run("float32").digest
    with pytest.raises(pm.UsageError, match="precision from bfloat16 to float32"):
        job.run("untold", precision="float32", steps=80)


def test_bfloat16_with_nothing_to_act_on_is_reported(caplog, monkeypatch):
    monkeypatch.setattr(machine, "has_bfloat16", lambda device: True)
    tiny_job("dqn", precision="bfloat16").run("job")
    assert caplog.text.count("precision=bfloat16 has changed nothing in the first update of agent") == 1


def test_metrics_before_the_first_update_bring_no_false_warning(caplog, monkeypatch):
    monkeypatch.setattr(machine, "has_bfloat16", lambda device: True)

    class Chatty:
        def train(self):
            return dict(super().train()) | {"rounds": 1}

    tiny_job("dqn", Chatty, precision="bfloat16", hidden=[32, 32], batch_size=32, warmup_steps=40).run("job")
    assert "has changed nothing" not in caplog.text


def test_the_jobs_arithmetic_holds_wherever_its_learner_runs():
    seen = set()

    class Part:
        def get_state(self):
            seen.add(("get", in_force().precision))

        def set_state(self, state):
            seen.add(("set", in_force().precision))

    class Holder(Linear):
        replica_scopes = ()

        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.part = Part()

    for steps in (64, 128):
        small_job(agent=Holder, precision="bfloat16", eval_every=0).run("job", steps=steps)
    assert seen == {("get", "bfloat16"), ("set", "bfloat16")}


@pytest.mark.without_xla
def test_a_subclass_can_assign_to_the_optimizers_packed_slots():
    class Forgetful:
        def train(self):
            metrics = super().train()
            for slot in self.optimizer.momentums:
                slot.assign(tf.zeros(slot.shape))
            return metrics

    job = tiny_job("dqn", Forgetful)
    job.run("job")
    params = pm.load("job", job=job).get_global_params()[1]
    assert (
        not params["optimizer/momentums/q/head/linear/1/bias"].any()
        and params["optimizer/velocities/q/head/linear/1/bias"].any()
    )
