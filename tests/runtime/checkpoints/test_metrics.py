import math
import shutil

import numpy as np
import pytest

from parmod.runtime.checkpoints.metrics import Averages
from tests.support.jobs import metrics, small_job
from tests.support.modules import Linear


@pytest.mark.parametrize(
    ("values", "mean"),
    [
        ([1, math.nan, 3], 2),
        ([1, math.inf], math.inf),
        ([np.array([1, -np.inf])], -math.inf),
        ([np.array([1, np.nan, 5])], 3),
    ],
)
def test_an_infinity_counts_and_a_nan_is_no_value(values, mean):
    averages = Averages()
    for value in values:
        averages.add("cost", value)
    assert averages.take()[0] == {"cost": mean}


class Spiky(Linear):
    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.rounds = 0

    def train(self):
        self.rounds += 1
        return {"ratio": math.inf if self.rounds == 3 else 1.0}


def test_an_infinite_mean_is_null_also_across_a_resume():
    job = small_job(agent=Spiky, log_every=10)
    job.run("job", steps=30, checkpoint_every=5, keep_checkpoints=9)
    for number in (4, 5, 6):
        shutil.rmtree(f"job/checkpoints/{number:012d}")
    assert job.run("job", steps=30).resumed_from == [15]
    assert [line["agent/ratio"] for line in metrics("job")] == [1.0, None, 1.0]
