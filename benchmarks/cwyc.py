"""Control What You Can on Boxes: what it learns beside three other agents, and what its 29 modules cost.

python -m benchmarks.cwyc learning [FOLDER]   # goes on with the runs in FOLDER, and draws docs/agents/cwyc.png
python -m benchmarks.cwyc speed               # needs an idle machine
python -m benchmarks.cwyc memory
"""

import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import psutil

import parmod as pm
from parmod.envs.builtin.boxes import TASKS
from parmod.runtime.config.resolved import resolve
from parmod.runtime.loop.session import Session, StartOptions
from parmod.runtime.trained.trained_job import Trained
from tests.support.hierarchies import cwyc_job

SEEDS, HELD_OUT_EPISODES = range(3), 1_000
CWYC = cwyc_job()
_SHARED = ("steps", "envs_per_worker", "rollout_steps", "lag", "placement", "threads", "eval_every", "eval_episodes")
_CONFIG = resolve(CWYC).config
VARIANTS = {
    "learned plan": CWYC,
    "given plan": CWYC.with_settings(**{"planner.given": [0, 0, 1, 0, 0], "subgoals": "given"}),
    "no plan": CWYC.with_settings(**{"planner.given": list(range(len(TASKS)))}),
    "flat SAC": pm.Job(
        CWYC.env,
        {"agent": pm.module("sac", **CWYC.modules["policy_0"].settings | {"buffer_size": _CONFIG.steps})},
        **{name: getattr(_CONFIG, name) for name in (*_SHARED, "log_every", "log_info")},
    ),
}


def lines_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def curves(folder):
    """The steps of the evaluations, and each task's success in them."""
    lines = [line for line in lines_of(folder) if "eval_success" in line]
    return [line["env_steps"] for line in lines], np.array([[own[f"eval_info/{t}"] for t in TASKS] for own in lines])


def learning(root):
    runs = {name: [root / f"{name.replace(' ', '-')}-{seed}" for seed in SEEDS] for name in VARIANTS}
    competence = {}
    for name, job in VARIANTS.items():
        for seed, folder in zip(SEEDS, runs[name], strict=True):
            job.run(folder, seed=seed)
            scores = pm.evaluate(folder, episodes=HELD_OUT_EPISODES, job=job)["mean_info"]
            competence[name, seed], last = np.mean([scores[task] for task in TASKS]), lines_of(folder)[-1]
            each = ", ".join(f"{task} {scores[task]:.2f}" for task in TASKS)
            logged = f", {last['competence']:.3f} logged" if "competence" in last else ""
            print(f"{name}, seed {seed}: {competence[name, seed]:.3f} ({each}){logged}, {last['wall_s']:.0f} s")
    planners = [Trained.open(folder, job=CWYC).modules["planner"] for folder in runs["learned plan"]]
    draw(
        runs,
        np.mean([planner.values for planner in planners], 0),
        Path(__file__).parent.parent / "docs/agents/cwyc.png",
    )
    for folder, planner in zip(runs["learned plan"], planners, strict=True):
        plans = [planner.plan(task, pm.Context(greedy=True))[::-1] for task in range(len(TASKS))]
        late = [line for line in lines_of(folder) if line["env_steps"] > 0.75 * _CONFIG.steps]
        shares = np.mean([[line[f"selector/time_{task}"] for task in range(len(TASKS))] for line in late], 0)
        print(f"{folder.name}: plans {plans}; shares of the last quarter's steps {shares.round(3)}")
        assert plans[2] == [0, 1, 2] and shares.argmin() == TASKS.index("random")
    assert all(competence["learned plan", seed] >= 0.55 and competence["flat SAC", seed] < 0.35 for seed in SEEDS)


def draw(runs, links, path):
    figure, (graph, by_task, by_agent) = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    draw_graph(graph, links)

    def band(axes, steps, values, **style):
        [line] = axes.plot(np.divide(steps, 1_000), values.mean(0), **style)
        axes.fill_between(line.get_xdata(), values.min(0), values.max(0), color=line.get_color(), alpha=0.15, lw=0)

    for (name, folders), dashes in zip(runs.items(), ("-", "--", "-.", ":"), strict=True):
        steps, success = curves(folders[0])[0], np.array([curves(folder)[1] for folder in folders])
        band(by_agent, steps, success.mean(-1), label=name, color="0.15", linestyle=dashes)
        for index, task in enumerate(TASKS) if name == "learned plan" else ():
            band(by_task, steps, success[..., index], label=task)
    for axes, title in ((by_task, "Success in each task"), (by_agent, "Competence")):
        axes.set(title=title, xlabel="thousands of env steps", ylim=(-0.03, 1.03))
        axes.legend(
            frameon=False, fontsize=8, ncols=1 if axes is by_task else 2, loc=(0.72, 0.55) if axes is by_task else 1
        )
    figure.savefig(path, dpi=80)


def draw_graph(axes, links):
    """Each task's best link, and faintly its others that leave a tenth of an episode or more."""
    places = np.array([(1, 1), (2.2, 1.7), (3.4, 1), (2.2, 0.3), (3.4, 0), (-0.1, 1)])  # the last is the start
    for index, name in enumerate([*TASKS, "start"]):
        box = {"boxstyle": "round", "fc": f"C{index}" if index < len(TASKS) else "0.4", "ec": "none"}
        axes.text(*places[index], name, color="white", ha="center", va="center", bbox=box)
    for (before, task), value in np.ndenumerate(links):
        if value >= 0.1:
            is_best, source = value == links[:, task].max(), places[-1 if before == task else before]
            arrow = {"arrowstyle": "-|>", "shrinkA": 22, "shrinkB": 30 if task == 0 else 22}
            arrow |= (
                {"lw": 1 + 2 * value, "color": "0.1"}
                if is_best
                else {"color": "0.8", "connectionstyle": "arc3,rad=-0.25"}
            )
            axes.annotate("", places[task], source, arrowprops=arrow, zorder=int(is_best))
            if is_best:
                axes.text(
                    *(source + places[task]) / 2 + (-0.08, 0.16 if places[task][1] >= source[1] else -0.25),
                    f"{value:.2f}",
                    ha="center",
                )
    axes.set(title="Learned task graph", xlim=(-0.5, 3.9), ylim=(-0.3, 2.1))
    axes.axis("off")


def opened(job, folder, **settings):
    session = Session(job.with_settings(jobdir=folder, eval_every=0, **settings), StartOptions())
    session.open()
    return session


def speed(root):
    """Whole runs in both placements, taking turns of five rounds, so that both see the same machine."""
    sessions, seconds = {}, {}
    for placement in ("process", "inline"):
        began = time.perf_counter()
        sessions[placement] = opened(CWYC, root / placement, placement=placement)
        seconds[placement] = [time.perf_counter() - began]
    while not sessions["inline"].trainer.is_finished:
        for placement, session in sessions.items():
            began = time.perf_counter()
            for _ in range(5):
                session.trainer.advance()
            seconds[placement].append(time.perf_counter() - began)
    digests = {session.trainer.checkpoint().manifest["digest"] for session in sessions.values()}
    for session in reversed(sessions.values()):
        session.close()
    ratios = np.divide(seconds["inline"], seconds["process"])[1:]
    inline, process = sum(seconds["inline"]), sum(seconds["process"])
    print(f"inline {inline:.0f} s, processes {process:.0f} s: {inline / process:.2f}x, with the start")
    print(f"the turns: median {statistics.median(ratios):.2f}x, quartiles {np.quantile(ratios, (0.25, 0.75)).round(2)}")
    print(f"of which opening took {seconds['inline'][0]:.1f} s and {seconds['process'][0]:.1f} s; digests {digests}")
    assert len(digests) == 1
    assert inline / process >= 1.5


def megabytes_of(folder, *, has_generators, module_processes):
    """Of the driver and all its children after 100,000 steps. Proportional set sizes count shared pages only once."""
    core = {scope: recipe for scope, recipe in CWYC.modules.items() if not scope.startswith("subgoal")}
    fewer = pm.Job(CWYC.env, core, subgoals="given", **{name: getattr(_CONFIG, name) for name in _SHARED})
    job = CWYC if has_generators else fewer
    session = opened(job, folder, module_processes=module_processes)
    for _ in range(50):
        session.trainer.advance()
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    megabytes = sum(process.memory_full_info().pss for process in processes) / 1e6
    session.close()
    print(f"{len(job.modules)} modules in {len(processes)} processes: {megabytes:.0f} MB", flush=True)
    return megabytes


def memory(root):
    """Without the 20 generators, as it is, and with a process for each module. Each has a new driver."""
    sizes = []
    for has_generators, count in ((False, 0), (True, 0), (True, len(CWYC.modules))):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            folder = root / f"memory-{len(sizes)}"
            sizes.append(
                pool.submit(megabytes_of, folder, has_generators=has_generators, module_processes=count).result()
            )
    assert sizes[1] - sizes[0] < (sizes[2] - sizes[1]) / 4


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"learning": learning, "speed": speed, "memory": memory}[sys.argv[1]](Path(*sys.argv[2:] or [scratch]))
