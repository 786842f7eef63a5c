"""SciPy's statistics, and runs with chosen scores."""

import json
import shutil
from pathlib import Path

import numpy as np
from scipy import stats

from tests.support.envs import Ledger
from tests.support.jobs import small_job


def trimmed(values, axis=0):
    return stats.trim_mean(values, 0.25, axis)


def mann_whitney(ours, theirs, axis=-1):
    return (
        stats.mannwhitneyu(ours, theirs, axis=axis, method="asymptotic").statistic / ours.shape[-1] / theirs.shape[-1]
    )


def scipys_interval(samples, statistic):
    options = {"n_resamples": 20_000, "method": "percentile", "rng": np.random.default_rng(1)}
    return tuple(stats.bootstrap(samples, statistic, **options).confidence_interval)


def fake(folder, scores, **settings):
    """Finished jobs, one for each seed, whose evaluations were 0 and then that score."""
    template = Path(small_job(**{"env": Ledger, "steps": 10} | settings).run("template", overwrite=True))
    record = json.loads((template / "job.json").read_text())
    for seed, score in enumerate(scores):
        copy = shutil.copytree(template, Path(folder, str(seed)))
        record["settings"]["job"]["seed"] = seed
        (copy / "job.json").write_text(json.dumps(record))
        lines = [{"env_steps": steps, "wall_s": 1, "eval_return": value} for steps, value in [(5, 0), (10, score)]]
        (copy / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
