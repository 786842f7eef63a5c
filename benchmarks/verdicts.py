"""Off-policy evaluation against known answers.

python -m benchmarks.verdicts bandit MEN.csv WOMEN.csv         the Open Bandit sample's logs of Thompson sampling
python -m benchmarks.verdicts exact [DYNAMICS.npz] [--estimated]   200 logs each of two small tasks, and of ICU-Sepsis
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import parmod as pm
from tests.support.tabular import TabularTask, machine, offers

LEAST_COVERAGE, MOST_FALSE, LEAST_FOUND = 0.9, 0.05, 0.8
BANDIT_COLUMNS = {
    "obs": "position,user_feature_*,user-item_affinity_*",
    "action": "item_id",
    "reward": "click",
    "probability": "propensity_score",
}


def bandit(paths):
    for path in paths:
        arms = pd.read_csv(path)["item_id"].nunique()
        report = pm.evaluate(lambda _, arms=arms: [1 / arms] * arms, dataset=path, columns=BANDIT_COLUMNS)
        estimates = ", ".join(f"{name} {estimate['value']:.7f}" for name, estimate in report["estimates"].items())
        print(
            f"{path}: {estimates}; {report['effective_episodes']:.1f} effective; {report['verdict']}. {report['cause']}"
        )
    return True


def sepsis(path):
    """The clinicians' policy logs, with a fifth of its choices at random. The log has a state's 47 features."""
    with np.load(path) as arrays:
        transitions, features = arrays["tx_mat"], arrays["state_cluster_centers"]
        logging = 0.8 * arrays["expert_policy"] + 0.2 / 25
        logging[713:] = 1 / 25
        task = TabularTask(transitions, arrays["r_mat"], arrays["d_0"], logging, ends=(713, 714, 715), horizon=500)
    task.features, task.episodes, task.temperature = features, 5_000, 0.1
    return task


def policies_of(task):
    """False alarms are likeliest for a policy that is slightly worse, and narrow intervals for one that is far off."""
    return {
        "better": task.tilted(task.temperature),
        "slightly worse": task.tilted(-20 * task.temperature),
        "better and far off": task.mixed_with_extreme(1),
        "worse and far off": task.mixed_with_extreme(-1),
    }


def judged(task, policies, seeds, has_probabilities):
    threadpool_limits(1)
    reports = []
    for seed in seeds:
        log, columns = task.log(seed)
        columns |= {} if has_probabilities else {"probability": None}
        reports.append(
            {name: pm.evaluate(task.as_function(one), dataset=log, columns=columns) for name, one in policies.items()}
        )
    return reports


def exact(arguments):
    tasks = {"offers": offers(), "machine": machine()}
    tasks |= {"ICU-Sepsis": sepsis(*arguments.paths)} if arguments.paths else {}
    seeds, is_met = np.arange(arguments.logs) + arguments.first_seed, True
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        for title, task in tasks.items():
            policies, parts = policies_of(task), np.array_split(seeds, arguments.processes)
            done = pool.map(judged, repeat(task), repeat(policies), parts, repeat(not arguments.estimated))
            reports = [report for part in done for report in part]
            print(f"{title}: {task.episodes:,} episodes a log, whose policy earns {task.value(task.logging):.4f}")
            for name, policy in policies.items():
                is_met &= summarised(name, task.value(policy), [report[name] for report in reports])
    return is_met


def summarised(name, truth, reports):
    def share(holds):
        return np.mean(list(map(holds, reports)))

    covered = {
        key: share(lambda report, key=key: report["estimates"][key]["low"] <= truth <= report["estimates"][key]["high"])
        for key in reports[0]["estimates"]
    }
    verdicts = {key: share(lambda report, key=key: report["verdict"] == key) for key in ("better", "worse", "unknown")}
    effective = np.median([report["effective_episodes"] for report in reports])
    shown = [", ".join(f"{key} {value:.1%}" for key, value in shares.items()) for shares in (covered, verdicts)]
    print(f"  {name}, {truth:.4f}, {effective:,.0f} effective. Covered by {shown[0]}. Called {shown[1]}.", flush=True)
    is_right = verdicts["worse" if "better" in name else "better"] <= MOST_FALSE
    return is_right and covered["dr"] >= LEAST_COVERAGE and (name != "better" or verdicts["better"] >= LEAST_FOUND)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("part", choices=("bandit", "exact"))
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--estimated", action="store_true", help="leave the logs' probabilities out")
    for flag, default in (("--logs", 200), ("--first-seed", 0), ("--processes", 2)):
        parser.add_argument(flag, type=int, default=default)
    given = parser.parse_intermixed_args()
    sys.exit(not (bandit(given.paths) if given.part == "bandit" else exact(given)))
