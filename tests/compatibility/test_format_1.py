"""A job folder in format 1, which every later version must open. Never regenerate it."""

import json
import shutil
from pathlib import Path

from parmod.utils import archive
from tests.support.jobs import metrics

FIXTURE = Path(__file__).parent / "format_1/prioritized"


def test_opens_evaluates_and_resumes(cli):
    shutil.copytree(FIXTURE, "job")
    assert cli("inspect", "job", "--verify")[0] == 0
    assert json.loads(cli("eval", "job", "--json")[1])["mean_return"] > 8
    assert cli("resume", "job", "--steps", 400)[0] == 0
    facts = json.loads(cli("inspect", "job", "--json")[1])
    assert (facts["env_steps"], facts["resumed_from"]) == (400, [300])
    assert [line["env_steps"] for line in metrics("job")] == [100, 200, 300, 400]
    buffer = archive.read(Path("job/checkpoints/000000000008/agent.buffers.npz"))["_buffer"]
    assert buffer["header"]["ring"]["steps"] == (0, 400)  # the old steps are still there
