import json
import time

import pytest

from parmod.runtime.loop.time_split import time_split
from tests.support.envs import Walk
from tests.support.jobs import small_job
from tests.support.modules import Linear

DRIVER = {"collecting": 6.0, "learning": 3.0, "evaluation": 0.5}
WORKERS = [{"envs": 3.0, "acting": 1.0}, {"envs": 0.5, "acting": 1.0}]


@pytest.mark.parametrize(
    ("collecting", "in_turn", "expected"),
    [
        (6.0, True, {"envs": 3.5, "acting": 2.0, "waiting": 1.5, "other": 0.5}),
        (6.0, False, {"envs": 3.0, "acting": 1.0, "waiting": 3.0, "other": 0.5}),
        (1.0, False, {"envs": 0.75, "acting": 0.25, "waiting": 1.0, "other": 5.5}),  # the rest ran beside the update
    ],
)
def test_the_parts_add_up_to_the_clock(collecting, in_turn, expected):
    split = time_split(10.0, DRIVER | {"collecting": collecting}, WORKERS, [{"update": 2.0}], in_turn=in_turn)
    assert split == expected | {"update": 2.0, "compiling": 0.0, "evaluation": 0.5}


def test_each_kind_of_work_is_counted_as_what_it_is(cli, monkeypatch):
    """On a clock that only these move."""
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def taking(seconds, method):
        def timed(*arguments):
            time.perf_counter.clock[0] += seconds
            return method(*arguments)

        return timed

    time.perf_counter.clock = clock
    monkeypatch.setattr(Walk, "step", taking(2, Walk.step))
    monkeypatch.setattr(Linear, "act", taking(1, Linear.act))
    monkeypatch.setattr(Linear, "train", taking(70, Linear.train))
    status, _, output = cli(
        "train", "--jobdir", "job", job=small_job(steps=20, rollout_steps=10, envs_per_worker=1, eval_every=0)
    )
    shares = "200.0 s: envs 20%, acting 10%, update 70%, compiling 0%, waiting 0%, evaluation 0%, other 0%"
    assert status == 0 and f"Time: {shares}" in output and shares in cli("inspect", "job")[1]
    assert json.loads(cli("inspect", "job", "--json")[1])["seconds"]["envs"] == 40
