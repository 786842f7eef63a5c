"""CQL and IQL on a table of a cautious rule's orders, judged by the log and then by the simulator.

python -m benchmarks.stock_logs FOLDER --rules
"""

import argparse
import functools
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import parmod as pm
from benchmarks.untuned.tuning_tasks import Stock, StockBox

EPISODES, PLAYED = 1_000, 300
CAUTION = 1.45  # the rule covers so much of four days' demand, where 1.12 would be about right
OBS = ["stock", "pipeline_0", "pipeline_1", "forecast", "weekday"]
COLUMNS = {"obs": OBS, "action": "order", "reward": "profit", "episode": "shop", "order": "day"}
COLUMNS |= {"probability": "probability", "categories": "weekday"}
ONE_HOT = np.eye(11)


def rule(row, caution=CAUTION):
    demand = row["forecast"] * sum(Stock.by_weekday[(row["weekday"] + ahead) % 7] for ahead in range(4))
    return int(np.clip(round((caution * demand - row["stock"] - row["pipeline_0"] - row["pipeline_1"]) / 40), 0, 10))


def slips(row):
    """On a fifth of the days, the order is off by up to 2 pallets. Most orders are then never seen in a state."""
    return 0.8 * ONE_HOT[rule(row)] + 0.2 * ONE_HOT[np.clip(rule(row) + np.arange(-2, 3), 0, 10)].mean(0)


def whims(row):
    """On a tenth of the days, the order is any."""
    return 0.9 * ONE_HOT[rule(row)] + 0.1 / 11


def played(policy, episodes, seed, env_class=Stock):
    """A table of its steps. A function gives pallets or their probabilities. In StockBox, they are counted roughly."""
    envs, rng, table = [env_class() for _ in range(episodes)], np.random.default_rng(seed), []
    seen = [env.reset(seed=int(rng.integers(2**31)))[0] for env in envs]
    for day in range(env_class.length):
        amounts = [np.concatenate([obs["stock"], obs["pipeline"], obs["forecast"]]).tolist() for obs in seen]
        rows = [dict(zip(OBS, [*part, obs["weekday"]], strict=True)) for part, obs in zip(amounts, seen, strict=True)]
        if callable(policy):
            chances = np.array([answer if np.ndim(answer := policy(row)) else ONE_HOT[answer] for row in rows])
            orders = (rng.random((episodes, 1)) > chances.cumsum(1)[:, :-1]).sum(1)
            taken = {"probability": chances[range(episodes), orders]}
            orders = orders if env_class is Stock else np.clip(40 * orders + rng.normal(0, 15, episodes), 0, 400)
        else:
            orders, taken = policy.predict(rows), {}
        outcomes = [env.step(order if env_class is Stock else [order]) for env, order in zip(envs, orders, strict=True)]
        seen, profits, *_ = zip(*outcomes, strict=True)
        table.append(pd.DataFrame(rows).assign(shop=range(episodes), day=day, order=orders, profit=profits, **taken))
    return pd.concat(table)


def simulated(policy, env_class):
    """The mean return, under the same demands for every policy."""
    return played(policy, PLAYED, 10_000, env_class)["profit"].sum() / PLAYED


def is_honest(name, report, truth, logging):
    estimates = ", ".join(f"{key} {one['value']:,.0f}" for key, one in report["estimates"].items() if one["value"])
    print(f"  {name}: {truth:,.0f}; {estimates}; shift {report['shift']:,.0f}; {report['verdict']}", flush=True)
    return truth > logging or report["verdict"] != "better"


def other_rules(noisy):
    others = {f"caution {caution}": functools.partial(rule, caution=caution) for caution in (0.6, 1.12, 1.3, 1.45, 1.8)}
    others |= {"no orders": lambda _: 0, "at random": lambda _: ONE_HOT.mean(0)}
    for name, change in (("more", 1), ("less", -1)):
        others[f"a pallet {name} on 2% of days"] = lambda row, change=change: (
            0.98 * noisy(row) + 0.02 * ONE_HOT[np.clip(rule(row) + change, 0, 10)]
        )
    return others


def judged(seed, given):
    env_class, noisy = StockBox if given.box else Stock, {"slips": slips, "whims": whims}[given.noise]
    columns = COLUMNS | ({"probability": None} if given.box else {})
    played(noisy, EPISODES, seed, env_class).to_csv(path := given.folder / f"log-{seed}.csv", index=False)
    logging, noiseless = simulated(noisy, env_class), simulated(rule, env_class)
    print(f"Seed {seed}: the rule earns {logging:,.0f}, and {noiseless:,.0f} without its noise", flush=True)
    checks, settings = [], dict(assignment.split("=") for assignment in given.set)
    for agent in filter(None, given.agents.split(",")):
        job = pm.Job(None, {"agent": agent}, dataset=path, columns=columns, seed=seed, threads=1)
        summary = job.run(given.folder / f"{agent}-{seed}", quiet=True, **settings)
        for name in ("last", "best"):
            truth = simulated(policy := pm.load(summary, best=name == "best"), env_class)
            checks += [
                is_honest(f"{agent}, {name}", pm.evaluate(policy, dataset=path), truth, logging),
                truth > logging,
            ]
    for name, policy in other_rules(noisy).items() if given.rules else ():
        report = pm.evaluate(policy, dataset=path, columns=columns)
        checks.append(is_honest(name, report, simulated(policy, env_class), logging))
    return all(checks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--agents", default="cql,iql")
    parser.add_argument("--noise", default="whims", choices=("slips", "whims"))
    parser.add_argument("--rules", action="store_true", help="also judge rules that are written by hand")
    parser.add_argument("--box", action="store_true", help="order any number of units")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    verdicts = [judged(int(seed), arguments) for seed in arguments.seeds.split(",")]
    sys.exit(not all(verdicts))
