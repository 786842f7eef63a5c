import copy
import json
from pathlib import Path
from types import SimpleNamespace

import imageio.v2 as imageio
import numpy as np
import pytest
from gymnasium import spaces

import parmod as pm
from parmod.cli import video
from parmod.cli.plot import aggregate, interquartile_mean
from parmod.utils import nest
from parmod.utils.spaces import join_observations, split_actions
from tests.support.envs import AnySpaces, Masked
from tests.support.forking import forked_python
from tests.support.jobs import small_job


def test_interquartile_mean_and_its_interval():
    assert interquartile_mean(np.array([100, 1, 2, 4, 3, 5, 6, -50])) == 3.5
    curves = [
        (np.array([0.0, end]), np.array([0.0, end * slope])) for slope, end in [(1, 10), (2, 20), (3, 20), (90, 20)]
    ]
    grid, mean, (low, high) = aggregate(curves)
    assert grid[-1] == 10 and mean[-1] == pytest.approx(25) and 10 <= low[-1] < 25 < high[-1] <= 900


def test_plot_groups_seeds_and_labels_what_differs(cli):
    for seed, lr in [(0, 0.1), (1, 0.1), (0, 0.2)]:
        small_job(seed=seed, lr=lr).run(f"my $runs é/{seed}-{lr}")
    assert cli("plot", "my $runs é", "--out", "a.svg", "--x", "time")[0] == 0
    assert all(
        label in Path("a.svg").read_text() for label in ("Walk", "Linear, lr=0.1 (2 runs)", "lr=0.2 (1 run)", "seconds")
    )
    assert cli("plot", "my $runs é/0-0.1")[0] == 0 and imageio.imread("curves.png").std() > 0
    status, _, errors = cli("plot", "my $runs é", "--metric", "agent/los")
    assert status == 2 and "Did you mean 'agent/loss'" in errors
    assert cli("plot", "absent")[0] == cli("plot", "my $runs é", "--out", "a.bmp")[0] == 2


@pytest.mark.parametrize("name", ["a b é.mp4", "a.gif"])
def test_video_has_a_frame_for_each_step(cli, name):
    job = small_job("CartPole-v1", jobdir="job")
    job.run()
    status, output, _ = cli("eval", "--episodes", 1, "--video", name, "--json", job=job)
    with imageio.get_reader(name) as reader:
        frames = list(reader.iter_data())
    assert status == 0 and frames[0].shape[:2] == (400, 600)
    steps = json.loads(output)["mean_length"]
    assert len(frames) == steps if name.endswith("mp4") else steps / 2 < len(frames) <= steps  # GIF merges equal ones


@pytest.mark.parametrize(
    ("pixel", "expected"),
    [
        ([0.0, 0.2, 1.0], [0, 51, 255]),
        ([0.0, 51.0, 300.0], [0, 51, 255]),
        ([0, 1, 1], [0, 1, 1]),
        ([True] * 3, [255] * 3),
    ],
)
def test_frames_of_other_types_become_bytes(pixel, expected):
    frame = video._render(SimpleNamespace(render=lambda: np.array([[pixel]])))
    assert frame.dtype == np.uint8 and frame.tolist() == [[expected]]


def test_what_cannot_be_drawn_or_exported_is_refused(cli):
    job = small_job(jobdir="job")
    job.run()
    for argv, message in [(["eval", "--video", "a.mp4"], "must take render_mode"), (["export"], "needs greedy_action")]:
        status, _, errors = cli(*argv, job=job)
        assert status == 2 and message in errors
    assert [path.name for path in Path().iterdir()] == ["job"]


RUN_EXPORTS = """
import sys, numpy as np, onnxruntime, tensorflow as tf
sys.modules["parmod"] = None
for folder in sys.argv[1:]:
    inputs, expected = dict(np.load(folder + "-inputs.npz")), np.load(folder + "-expected.npz")
    session = onnxruntime.InferenceSession(folder + "/export/policy.onnx", providers=["CPUExecutionProvider"])
    saved = tf.saved_model.load(folder + "/export/saved_model")
    served = saved.signatures["serving_default"](**{name: tf.constant(x) for name, x in inputs.items()})
    for name in expected:
        np.testing.assert_allclose(session.run([name], inputs)[0], expected[name], atol=1e-5)
        np.testing.assert_allclose(served[name], expected[name], atol=1e-5)
"""
MIXED = spaces.Dict(x=spaces.Box(3, 9, (2,)), n=spaces.Discrete(3, start=-1))
EXPORTED = {
    "ppo": lambda: AnySpaces(copy.deepcopy(MIXED), copy.deepcopy(MIXED)),
    "sac": lambda: AnySpaces(spaces.Box(0, 255, (8, 8), np.uint8), spaces.Box(2, 6, (2,))),
    "dqn": Masked,
}


@pytest.mark.slow
@pytest.mark.without_xla
def test_exports_give_the_agents_greedy_actions_without_parmod(cli):
    for name, make_env in EXPORTED.items():
        job = small_job(make_env, name, jobdir=name, steps=64, rollout_steps=8, hidden=[8], lr=0.02, eval_every=0)
        job.run()
        assert cli("export", job=job)[0] == 0
        agent, env = pm.load(name, job=job), make_env()
        raw = [env.reset(seed=seed)[0] for seed in range(16)]
        mask = np.array(raw, bool) if name == "dqn" else None
        acted = agent.act(join_observations(agent.spec.obs, raw), pm.Context(greedy=True, mask=mask))["action"]
        for kind, root, rows in [
            ("inputs", "obs", raw),
            ("expected", "action", list(split_actions(agent.spec.action, acted))),
        ]:
            arrays = {path.replace("/", "_"): x for path, x in nest.named_leaves(nest.stack(rows), root)}
            arrays = {key: x.astype(np.int32) if x.dtype == np.int64 else x for key, x in arrays.items()}
            np.savez(f"{name}-{kind}.npz", **arrays, **({"mask": mask} if kind == "inputs" and name == "dqn" else {}))
    done = forked_python("-c", RUN_EXPORTS, *EXPORTED)
    assert done.returncode == 0, done.stderr[-2000:]
