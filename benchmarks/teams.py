"""Several agents: PPO's presets on two MPE envs beside random and scripted play, and self-play on tic-tac-toe.

python -m benchmarks.teams [spread|listener|tictactoe] [FOLDER]   # goes on with the runs in FOLDER
"""

import itertools
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import parmod as pm
from parmod.envs.factory import EnvMaker, canonical_env_name

SPREAD, LISTENER = "mpe2.simple_spread_v3:parallel_env", "mpe2.simple_speaker_listener_v4:parallel_env"
TICTACTOE = "pettingzoo.classic.tictactoe_v3:env"
SEEDS, EPISODES = range(3), 1_000
PUSHES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])  # MPE's five actions


def built(name):
    return EnvMaker.create(canonical_env_name(name), {}, ())()


def at_random(env, _observations, rng):
    return {agent: int(rng.integers(env.action_space(agent).n)) for agent in env.agents}


def to_landmarks(env, observations, _rng):
    """The assignment with the least total distance, and for each agent the push that lets it coast nearest."""
    seen = np.array([observations[agent] for agent in env.agents])
    speeds, offsets = seen[:, :2], seen[:, 4:10].reshape(3, 3, 2)
    distances = np.linalg.norm(offsets, axis=-1)
    order = min(itertools.permutations(range(3)), key=lambda own: distances[range(3), own].sum())
    misses = offsets[range(3), order][:, None] - 0.4 * speeds[:, None] - 0.2 * PUSHES
    return dict(zip(env.agents, np.linalg.norm(misses, axis=-1).argmin(-1).tolist(), strict=True))


def mean_return(name, choose):
    """Over the agents, in PettingZoo's own loop."""
    env, rng, total = built(name), np.random.default_rng(0), 0.0
    for episode in range(EPISODES):
        observations, _ = env.reset(seed=episode)
        while env.agents:
            observations, rewards, *_ = env.step(choose(env, observations, rng))
            total += np.mean(list(rewards.values()))
    return total / EPISODES


def trained(name, folder, seed, **settings):
    return pm.Job(name, {"agent": "ppo"}, seed=seed, threads=1, **settings).run(folder, quiet=True)


def scored(name, folder, seed, settings):
    """The greedy policies' return, in PettingZoo's own loop too, and the run's minutes."""
    summary = trained(name, folder, seed, **settings)
    policies = {agent: pm.load(folder, policy=agent) for agent in built(name).possible_agents}
    score = mean_return(name, lambda env, seen, _: {own: policies[own].predict(seen[own]) for own in env.agents})
    return score, summary.metrics["wall_s"].iloc[-1] / 60


def spread(root, pool):
    runs = {
        label: [pool.submit(scored, SPREAD, root / f"{label}-{seed}", seed, {"central_critic": on}) for seed in SEEDS]
        for label, on in (("IPPO", False), ("MAPPO", True))
    }
    low, high = mean_return(SPREAD, at_random), mean_return(SPREAD, to_landmarks)
    print(f"simple_spread: random {low:.2f}, scripted {high:.2f}", flush=True)
    shares = []
    for label, futures in runs.items():
        for seed, (score, minutes) in zip(SEEDS, (future.result() for future in futures), strict=True):
            shares.append((score - low) / (high - low))
            print(f"{label}, seed {seed}: {score:.2f}, {shares[-1]:.0%} of the way, {minutes:.1f} min", flush=True)
    return min(shares) >= 0.7


def listener(root, pool):
    futures = [pool.submit(scored, LISTENER, root / f"listener-{seed}", seed, {}) for seed in SEEDS]
    low, scores = mean_return(LISTENER, at_random), [future.result() for future in futures]
    print(f"speaker-listener: random {low:.2f}", flush=True)
    for seed, (score, minutes) in zip(SEEDS, scores, strict=True):
        print(f"seed {seed}: {score:.2f}, {minutes:.1f} min", flush=True)
    return min(score for score, _ in scores) > low / 2


def games(policy, side):
    """Wins, draws, losses and illegal moves against a player who picks any free square."""
    env, rng, results, illegal = built(TICTACTOE), np.random.default_rng(0), [], 0
    for game in range(EPISODES):
        env.reset(seed=game)
        for agent in env.agent_iter():
            obs, reward, terminated, truncated, _ = env.last()
            if terminated or truncated:
                results += [reward] * (agent == side)
                env.step(None)
                continue
            move = policy.predict(obs) if agent == side else rng.choice(np.flatnonzero(obs["action_mask"]))
            illegal += not obs["action_mask"][move]
            env.step(move)
    return results.count(1), results.count(0), results.count(-1), illegal


def played(folder, seed):
    summary = trained(TICTACTOE, folder, seed)
    assert "its mask forbids" not in (folder / "job.log").read_text()
    results = {side: games(pm.load(folder), side) for side in ("player_1", "player_2")}
    return results, summary.metrics["wall_s"].iloc[-1] / 60


def tictactoe(root, pool):
    is_good = True
    for seed, (results, minutes) in enumerate(pool.map(played, [root / f"tictactoe-{own}" for own in SEEDS], SEEDS)):
        for side, (wins, draws, losses, illegal) in results.items():
            shown = f"{wins} wins, {draws} draws, {losses} losses, {illegal} illegal moves"
            print(f"tic-tac-toe, seed {seed}, as {side}: {shown}, {minutes:.1f} min", flush=True)
            is_good &= losses <= 0.05 * EPISODES and not illegal
    return is_good


if __name__ == "__main__":
    parts = {part.__name__: part for part in (spread, listener, tictactoe)}
    names, folders = [own for own in sys.argv[1:] if own in parts], [own for own in sys.argv[1:] if own not in parts]
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(2, spawning) as workers:
        missed = [name for name in names or parts if not parts[name](Path(*folders or [scratch]), workers)]
    assert not missed, missed
