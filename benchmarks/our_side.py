"""parmod's side of speed.py, with the verbs of peer_side.py and those that need no peer."""

import collections
import itertools
import statistics
import sys
import tempfile
import time

import parmod as pm
from parmod.runtime.loop.session import Session, StartOptions

PLAIN = {"normalize_obs": False, "normalize_reward": False, "anneal_steps": 0}
WIDE = PLAIN | {"hidden": (256, 256), "layer_norm": False, "lr": 3e-4, "n_step": 1}
DQN = {"rollout_steps": 256, "updates_per_round": 128, "batch_size": 64, "double": False, "dueling": False}
DQN |= {"max_grad_norm": 0}  # as in SBX, the faster peer; Stable-Baselines3 clips
PPO = PLAIN | {"envs_per_worker": 8, "rollout_steps": 128, "epochs": 4, "batch_size": 256, "lr": 3e-4}
WORKLOADS = {
    "ppo": pm.Job("CartPole-v1", {"agent": "ppo"}, **PPO),
    "dqn": pm.Job(
        "CartPole-v1",
        {"agent": "dqn"},
        buffer_size=100_000,
        warmup_steps=256,
        explore_steps=1,
        target_every=256,
        **DQN | WIDE,
    ),
    "sac": pm.Job(
        "HalfCheetah-v5",
        {"agent": "sac"},
        rollout_steps=1,
        updates_per_round=1,
        warmup_steps=16,
        batch_size=256,
        **WIDE,
    ),
}
WORKLOADS["dqn-short"] = WORKLOADS["dqn"].with_settings(rollout_steps=4, updates_per_round=1)
WORKLOADS["ppo-tensor"] = pm.Job("parmod/TensorCartPole", {"agent": "ppo"}, **PPO)
WORKLOADS["ppo-tensor-wide"] = WORKLOADS["ppo-tensor"].with_settings(
    envs_per_worker=64, rollout_steps=32, batch_size=512
)
WORKLOADS["ppo-pong"] = pm.Job("ALE/Pong-v5", {"agent": "ppo"}, **PPO)
ATARI_DQN = {"double": False, "dueling": False, "n_step": 1, "max_grad_norm": 10, "buffer_size": 10_000}
WORKLOADS["dqn-pong"] = pm.Job("ALE/Pong-v5", {"agent": "dqn"}, warmup_steps=256, explore_steps=1, **ATARI_DQN)
WORKLOADS["ppo-batch"] = pm.Job("parmod/BatchHalfCheetah", {"agent": "ppo"})
WORKLOADS["ppo-cheetah"] = pm.Job("HalfCheetah-v5", {"agent": "ppo"})
LSTM = PPO | {"memory": "lstm", "memory_size": 64, "previous_action": False, "hidden": (64, 64)}
WORKLOADS["ppo-lstm"] = pm.Job("CartPole-v1", {"agent": "ppo"}, **LSTM)
WORKLOADS["ppo-lstm-long"] = pm.Job("MountainCar-v0", {"agent": "ppo"}, env_kwargs={"max_episode_steps": 10**5}, **LSTM)


def forward(*sizes):
    """Multiply-adds for one row. The gradient of the weights takes as many."""
    return sum(inputs * outputs for inputs, outputs in itertools.pairwise(sizes))


def training(*sizes):
    """Forward, the weights' gradient, and that of each layer's inputs but the first's."""
    return 2 * forward(*sizes) + forward(*sizes[1:])


Q, ACTOR, CRITIC = (4, 256, 256, 2), (17, 256, 256, 12), (23, 256, 256, 1)
# The fewest FLOPs in the matrix products of one gradient step. Each of SAC's critics has a target's pass, its own
# training, and a pass for the actor, back to the action's 6 inputs.
LEAST = {
    "ppo": 2 * 256 * (training(4, 64, 64, 2) + training(4, 64, 64, 1)),
    "dqn": 2 * 64 * (forward(*Q) + training(*Q)),
    "sac": 2 * 256 * (forward(*ACTOR) + training(*ACTOR))
    + 2 * 256 * 2 * (2 * forward(*CRITIC) + training(*CRITIC) + forward(6, *CRITIC[1:])),
}
LEAST["dqn-short"] = LEAST["dqn"]
UPDATES = {"ppo": 16, "dqn": 128, "dqn-short": 1, "sac": 1}  # in a round
SCRATCH = tempfile.TemporaryDirectory()


def started(name, threads, **settings):
    folder = tempfile.mkdtemp(dir=SCRATCH.name)
    session = Session(
        WORKLOADS[name].with_settings(jobdir=folder, steps=10**9, eval_every=0, threads=threads, **settings),
        StartOptions(),
    )
    session.open()
    return session


def rate(session, steps):
    began, progress = time.perf_counter(), session.trainer.progress
    before = progress.env_steps
    while progress.env_steps < before + steps:
        session.trainer.advance()
    return (progress.env_steps - before) / (time.perf_counter() - began)


def serve(threads):
    sessions = {}
    for line in sys.stdin:
        name, steps = line.split()
        sessions[name] = sessions.get(name) or started(name, threads)
        print("rate", rate(sessions[name], int(steps)), flush=True)


def flat(_space):
    import keras

    return keras.layers.Flatten()


def solve(threads, agent, env, seed, bar, every):
    job = pm.Job(env, {"agent": agent}, callbacks=[lambda line: line.get("eval_return", -1e9) >= float(bar)])
    if env.startswith("gymnax/"):  # as Rejax, which has only dense layers and a constant rate
        pm.register("model", "flat", flat)
        job = job.with_settings(model="flat", hidden=(128, 128), anneal_steps=0, steps=10**9)
    summary = job.run(SCRATCH.name, seed=seed, threads=threads, eval_every=every, quiet=True)
    sys.exit(int(summary.best["mean_return"] < float(bar)))


def seeds(_threads, count, steps, folder):
    """A study of them, or with one a plain job."""
    flags = ["--seeds", f"0-{int(count) - 1}"] if int(count) > 1 else ["--threads", "1"]
    job = WORKLOADS["ppo-tensor"].with_settings(steps=int(steps), eval_every=0)
    job.main([*flags, "--jobdir", folder, "--quiet"])


def flops_of(update):
    """Of the matrix products that a result or a variable depends on. XLA drops the others."""
    concrete = update.graph
    live, waiting = set(), [*(tensor.op for tensor in concrete.graph.outputs), *concrete.graph.control_outputs]
    while waiting:
        if (op := waiting.pop()) not in live:
            live.add(op)
            waiting += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    products = [op for op in live if op.type == "MatMul"]
    return sum(2 * op.inputs[0].shape.num_elements() * op.outputs[0].shape[1] for op in products)


def profile(threads):
    import tensorflow as tf

    spent = collections.Counter()

    def timed(part, call):
        def wrapper(*arguments, **keywords):
            began = time.perf_counter()
            result = call(*arguments, **keywords)
            spent[part] += time.perf_counter() - began
            return result

        return wrapper

    for name, steps in {"ppo": 60_000, "dqn": 6_000, "dqn-short": 4_000, "sac": 400}.items():
        session = started(name, threads)
        rate(session, steps // 4)
        hosts = session.trainer.hosts
        worker, module = hosts.workers[0].target, hosts.learners["agent"].target.learners["agent"].module
        worker._envs._steppers = [timed("env", step) for step in worker._envs._steppers]
        parts = [(worker._replicas.agent, "act", "acting"), (module, "store_transitions", "buffer")]
        parts += (
            [(module, "train", "update")]
            if name == "ppo"
            else [(module, "update", "update"), (module._buffer, "sample", "buffer")]
        )
        for owner, method, part in parts:
            setattr(owner, method, timed(part, getattr(owner, method)))
        spent.clear()
        began, rounds = time.perf_counter(), session.trainer.progress.round
        rate(session, steps)
        total, rounds = time.perf_counter() - began, session.trainer.progress.round - rounds
        spent["the rest"] = total - spent.total()
        shares = ", ".join(
            f"{part} {spent[part] / total:.0%}" for part in ("env", "acting", "buffer", "update", "the rest")
        )
        flops = flops_of(module._gradient_steps)
        speed = flops * UPDATES[name] * rounds / spent["update"] / 1e9
        print(f"{name}: {shares}; the update has {flops / LEAST[name]:.3f} of the fewest FLOPs, at {speed:.0f} GFLOP/s")
    square = tf.random.normal((256, 256)) / 16
    chain = tf.function(lambda x, w: [x := x @ w for _ in range(50)][-1], jit_compile=True, autograph=False)
    times = []
    for _ in range(10):
        began = time.perf_counter()
        chain(square, square + 0).numpy()
        times.append(time.perf_counter() - began)
    print(f"a bare 256x256x256 matmul in XLA runs at {50 * 2 * 256**3 / statistics.median(times) / 1e9:.0f} GFLOP/s")


def ratio_in_turns(first, second, steps, turns=9):
    return statistics.median(rate(first, steps) / rate(second, steps) for _ in range(turns))


def batched(threads):
    """The batched HalfCheetah against Gymnasium's, at the shape of each one's preset."""
    for shape in (
        {"envs_per_worker": 32, "rollout_steps": 64, "batch_size": 128},
        {"envs_per_worker": 8, "rollout_steps": 256, "batch_size": 256},
    ):
        sessions = [started(name, threads, **shape) for name in ("ppo-batch", "ppo-cheetah")]
        rates = [max(rate(session, 4096) for _ in range(3)) for session in sessions]
        print(
            f"{shape}: {rates[0]:,.0f} against {rates[1]:,.0f} steps/s, {ratio_in_turns(*sessions, 8192):.2f}x in turns"
        )


def bfloat16(threads):
    for name, steps in {"sac": 300, "ppo-pong": 1024, "dqn-pong": 400}.items():
        sessions = [started(name, threads, precision=precision) for precision in ("bfloat16", "float32")]
        for session in sessions:
            rate(session, steps)
        print(f"{name}: bfloat16 has {ratio_in_turns(*sessions, steps):.2f}x the throughput", flush=True)


def growth(threads):
    """Jobs take turns, so that both see the same machine."""
    fills = {"envs_per_worker": 32, "prioritized": True}
    large, small = (started("dqn", threads, buffer_size=size, warmup_steps=size, **fills) for size in (10**6, 10**5))
    rate(large, 1_020_000), rate(small, 120_000)
    print(f"dqn with a full buffer of 1M against 100k: {ratio_in_turns(large, small, 16_000):.2f}x the throughput")
    began = time.perf_counter()
    small.trainer.checkpoint()
    print(f"a checkpoint of 100k new steps: {(time.perf_counter() - began) / 300:.3%} of the default five minutes")
    old, young = started("ppo", threads), started("ppo", threads)
    rate(old, 1_000_000), rate(young, 100_000)
    print(f"ppo after 1M steps against after 100k: {ratio_in_turns(old, young, 10_000):.2f}x")
    silent = started("ppo", threads, log_every=10**9, tensorboard=False, checkpoint_minutes=0)
    rate(silent, 190_000)
    ratio = ratio_in_turns(young, silent, 20_000, turns=91)  # a median of nine moves by more than the cost
    print(f"ppo with default logging against none: {ratio:.3f}x")


if __name__ == "__main__":
    verbs = {verb.__name__: verb for verb in (serve, solve, seeds, batched, bfloat16, profile, growth)}
    verbs[sys.argv[1]](*sys.argv[3:])
