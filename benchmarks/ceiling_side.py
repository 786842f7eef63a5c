"""Rejax and RLtools, the ceilings of speed.py. It runs in the peers' venv, and does not import parmod.

ceiling_side.py serve LIBRARY THREADS: times each "WORKLOAD STEPS" line of its input
ceiling_side.py seeds rejax THREADS COUNT STEPS: trains that many seeds of PPO on CartPole under vmap
ceiling_side.py solve rejax THREADS ppo ENV SEED BAR EVERY: exits once an evaluation on MinAtar reaches BAR
"""

import math
import os
import shlex
import sys
import time

verb, library, threads, *rest = sys.argv[1:]
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(threads)])  # XLA sizes its pool by this
os.environ["OPENBLAS_NUM_THREADS"] = threads


def cartpole_ppo(envs=8, steps=128):
    import rejax

    return rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
        num_envs=envs,
        num_steps=steps,
        num_epochs=4,
        num_minibatches=4,
        ent_coef=0.0,
        max_grad_norm=0.5,  # Rejax clips each element, not the norm
    )


def rejax_ppo(*shape):
    import jax

    ppo = cartpole_ppo(*shape)
    state = ppo.init_state(jax.random.PRNGKey(0))
    rounds = 4  # of one compiled call, so that no number of steps compiles again
    chunk = jax.jit(lambda state: jax.lax.fori_loop(0, rounds, lambda _, state: ppo.train_iteration(state), state))
    chunk = chunk.lower(state).compile()

    def train(steps):
        nonlocal state
        before = int(state.global_step)
        for _ in range(math.ceil(steps / (rounds * ppo.iteration_size))):
            state = chunk(state)
        return int(jax.block_until_ready(state).global_step) - before

    return train


def rltools_sac():
    import gymnasium
    import rltools
    import scipy_openblas32 as blas

    # RLtools looks only for MKL, which is slower on AMD, or the system's BLAS. Its compiler's command takes any flags.
    folder = shlex.quote(blas.get_lib_dir())
    os.environ["RL_TOOLS_COMPILER"] = (
        "g++ -DRL_TOOLS_BACKEND_ENABLE_OPENBLAS -DRL_TOOLS_FORCE_BLAS -DRL_TOOLS_DISABLE_UNALIGNED_MEMORY_ALLOCATIONS"
        f" -Dcblas_sgemm=scipy_cblas_sgemm -Wl,--no-as-needed,-rpath,{folder} -L{folder} -l{blas.get_library()}"
    )
    module = rltools.SAC(
        lambda: gymnasium.make("HalfCheetah-v5"),
        interface_name=f"parmod_{threads}",  # sides that compile at once must not share a folder of the cache
        enable_evaluation=False,
        enable_blas=False,  # only its own search
        STEP_LIMIT=10**9,
        REPLAY_BUFFER_CAP=10**6,
        OPTIMIZER_ALPHA=3e-4,
        CRITIC_TARGET_UPDATE_INTERVAL=1,
        N_WARMUP_STEPS=256,  # of random actions, and no fewer than a batch
        **{
            f"{network}_{name}": value
            for network in ("ACTOR", "CRITIC")
            for name, value in {"HIDDEN_DIM": 256, "NUM_LAYERS": 3, "BATCH_SIZE": 256, "TRAINING_INTERVAL": 1}.items()
        },
    )
    state = module.State(0)

    def train(steps):
        for _ in range(steps):
            state.step()
        return steps

    train(256)  # the warm-up makes no updates, so no turn may count it
    return train


REJAX = {"ppo-tensor": rejax_ppo, "ppo-tensor-wide": lambda: rejax_ppo(64, 32)}
WORKLOADS = {"rejax": REJAX, "rltools": {"sac": rltools_sac}}[library]


def serve():
    trainers = {}
    for line in sys.stdin:
        name, steps = line.split()
        trainers[name] = trainers.get(name) or WORKLOADS[name]()
        began = time.perf_counter()
        print("rate", trainers[name](int(steps)) / (time.perf_counter() - began), flush=True)


def seeds(count, steps):
    import jax

    ppo = cartpole_ppo().replace(total_timesteps=int(steps), eval_freq=int(steps), eval_callback=lambda *_: 0)
    jax.block_until_ready(jax.jit(jax.vmap(ppo.train))(jax.random.split(jax.random.PRNGKey(0), int(count))))


def solve(_agent, env, seed, bar, every):
    """With the settings of parmod's side."""
    import jax
    import rejax
    from rejax.evaluate import evaluate

    ppo = rejax.PPO.create(
        env=env.removeprefix("gymnax/"),
        agent_kwargs={"hidden_layer_sizes": (128, 128), "activation": "relu"},
        num_envs=32,
        num_steps=32,
        num_epochs=2,
        num_minibatches=4,
        learning_rate=2e-3,
        gae_lambda=0.8,
        ent_coef=0.1,
        max_grad_norm=0.5,
    )

    @jax.jit
    def train_and_evaluate(state):
        state = jax.lax.fori_loop(0, int(every) // ppo.iteration_size, lambda _, now: ppo.train_iteration(now), state)

        def greedy(obs, _rng):
            return ppo.actor.apply(state.actor_ts.params, obs[None], method="_action_dist").mode()[0]

        _, returns = evaluate(greedy, state.rng, ppo.env, ppo.env_params, 10, ppo.env_params.max_steps_in_episode)
        return state, returns.mean()

    state, score = ppo.init_state(jax.random.PRNGKey(int(seed))), -math.inf
    while score < float(bar):
        state, score = train_and_evaluate(state)
        print(f"num_timesteps={state.global_step}, episode_reward={score}")


{"serve": serve, "seeds": seeds, "solve": solve}[verb](*rest)
