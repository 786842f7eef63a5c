"""What the two modules that are not policies do for an agent, over three seeds.

python benchmarks/helpers.py
"""

import tempfile

import parmod as pm

SEEDS, LIMIT = range(3), 300_000


def steps_to_first_goal(bonus, seed):
    found = []

    def stop_at_goal(line):
        found.extend([line["env_steps"]] if line.get("episode_success") else [])
        return bool(found)

    modules = {"agent": pm.module("ppo", lr=1e-3, entropy_weight=0.01)}
    modules |= {"model": pm.module("forward_model", bonus=bonus)} if bonus else {}
    with tempfile.TemporaryDirectory() as folder:
        pm.Job("Lock", modules, callbacks=[stop_at_goal]).run(folder, steps=LIMIT, seed=seed, eval_every=0, threads=1)
    return f"{found[0]:,}" if found else f"over {LIMIT:,}"


def task_shares(seed):
    modules = {"agent": pm.module("ppo", lr=1e-3, gamma=0), "tasks": pm.module("task_selector", tasks=3)}
    with tempfile.TemporaryDirectory() as folder:
        job = pm.Job("ThreeTasks", modules)
        job.run(folder, steps=40_000, seed=seed, eval_every=0, threads=1)
        from parmod.runtime.trained.trained_job import Trained

        episodes = Trained.open(folder).modules["tasks"].episodes
    return "/".join(f"{share:.0%}" for share in episodes / episodes.sum())


if __name__ == "__main__":
    for bonus in (1.0, 0.0):
        print(f"Lock, bonus {bonus}: steps to the first goal:", [steps_to_first_goal(bonus, seed) for seed in SEEDS])
    print("ThreeTasks: episodes on mastered/learnable/impossible:", [task_shares(seed) for seed in SEEDS])
