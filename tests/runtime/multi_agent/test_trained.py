"""Built-in agents as policies: MAPPO's numbers, and eval, predict, export and check."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Discrete

import parmod as pm
from parmod import testing
from parmod.agents.ppo import PPO
from parmod.envs.factory import EnvMaker
from parmod.runtime.loop.init_from import initialise_from
from parmod.testing.trial import learner_of, running
from tests.support.hierarchies import Idle
from tests.support.jobs import metrics
from tests.support.teams import LISTENER, TICTACTOE, Hands, Obedient, Shifts, Turns, self_play_job

pytestmark = pytest.mark.without_xla
SMALL = ["--steps", 100, "--envs-per-worker", 2, "--set", "hidden=8", "--set", "epochs=1", "--eval-every", 0]


def exported(folder, **inputs):
    return onnxruntime.InferenceSession(f"{folder}/policy.onnx").run(None, inputs)[0]


def test_the_central_critics_loss_against_numbers_by_hand():
    env = pm.Spec.from_env(type("Env", (), {"observation_space": Box(-9, 9, (1,)), "action_space": Discrete(2)}))
    spec = pm.Spec(env.obs, env.action, state=env.with_spaces(obs=Box(-9, 9, (2,))).obs)
    flags = {"normalize_obs": False, "normalize_reward": False, "central_critic": True}
    agent = PPO("agent", spec, PPO.Config(hidden=(), gamma=0.5, gae_lambda=0.5, epochs=1, **flags))
    agent.set_params(
        {"critic/0/kernel": np.float32([[1], [2], [3]]), "critic/0/bias": np.zeros(1, np.float32)}, "critic"
    )
    columns = {"obs": [[1], [2]], "next_obs": [[2], [0]], "state": [[1, 0], [0, 1]], "next_state": [[0, 1], [1, 1]]}
    batch = {
        name: np.float32(own)[:, None] for name, own in (columns | {"reward": [1, 2], "log_prob": [-1, -1]}).items()
    }
    batch |= {
        "action": np.zeros((2, 1), int),
        "terminated": np.zeros((2, 1), bool),
        "truncated": np.array([[0], [1]]) > 0,
    }
    agent.store_transitions(batch, pm.RoundInfo(2))
    # Values 3 and 5, then 5 and 5. Errors 1 + 2.5 - 3 and 2 + 2.5 - 5, so advantages 0.5 - 0.125 and -0.5.
    assert agent.train()["value_loss"] == pytest.approx(0.5 * (0.375**2 + 0.5**2) / 2)
    assert agent.probabilities(np.float32([1])).shape == (2,)
    with pytest.raises(pm.UsageError, match="With central_critic, PPO has no values"):
        agent.values(np.float32([1]))


def test_schedules_count_the_envs_steps_and_not_the_agents(monkeypatch):
    rates = []
    monkeypatch.setattr(PPO, "learn_from_rollout", lambda agent, rollout, lr: rates.append(lr) or {})
    shape = {"steps": 40, "envs_per_worker": 1, "rollout_steps": 10, "eval_every": 0}
    pm.Job(Hands, {"agent": "ppo"}, lr=1.0, schedules={"lr": "linear:0.2"}, **shape).run("run")
    assert rates == pytest.approx([0.8, 0.6, 0.4, 0.2])


@pytest.mark.slow
def test_two_policies_with_other_spaces_from_the_command_line(cli):
    status, _, log = cli("train", "ppo", LISTENER, "--jobdir", "run", "--set", "listener.central_critic=true", *SMALL)
    assert status == 0 and "speaker plays speaker_0; listener plays listener_0" in log and "warning" not in log
    assert cli("resume", "run", "--steps", 150)[0] == 0
    assert {"speaker/episode_return", "listener/entropy"} <= metrics("run")[-1].keys()
    assert json.loads(cli("inspect", "run", "--json")[1])["exact"]
    shown = cli("eval", "run", "--episodes", 2)[1]
    assert "By policy: speaker" in shown and "return/listener_0" in shown
    assert "cannot share the policy speaker" in cli("eval", "run", "--set", "policies.listener_0=speaker")[2]
    assert "has the agents player_0, player_1" in cli("eval", "run", "--env", "tests.support.teams:Hands")[2]

    with pytest.raises(pm.UsageError, match="has the policies speaker, listener"):
        pm.load("run")
    assert cli("export", "run")[0] == 0
    for name, scope, size in (("speaker", "speaker", 3), ("listener_0", "listener", 11)):
        obs = np.random.default_rng(0).normal(size=(50, size)).astype(np.float32)
        actions = pm.load("run", policy=name).predict(obs)
        assert len(set(actions)) > 1 and (exported(f"run/export/{scope}", obs=obs) == actions).all()
    assert "Did you mean 'speaker'" in cli("export", "run", "--policy", "speeker")[2]
    assert cli("train", "ppo", LISTENER, "--jobdir", "run", "--overwrite", *SMALL, "--steps", 1)[0] == 0
    assert not Path("run/export").exists()


@pytest.mark.slow
def test_a_mask_in_the_observation_is_obeyed_in_training_by_predict_and_by_the_export(cli, caplog):
    self_play_job().run("run")
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert cli("export", "run")[0] == 0
    policy, env = pm.load("run"), EnvMaker.create(TICTACTOE, {}, ())()
    env.reset()
    while not any(env.terminations.values()):
        obs = env.last()[0]
        move = policy.predict(obs)
        inputs = {f"obs_{name}": np.float32([own]) for name, own in obs.items()}
        assert obs["action_mask"][move] and exported("run/export", **inputs) == [move]
        env.step(move)
    scores = pm.evaluate("run", episodes=100, policies={"player_1": "random"})
    returns = np.array(list(scores["agent_returns"].values()))
    assert (returns.sum(0) == 0).all()  # an illegal move would cost one player alone
    assert {-1, 1} <= set(returns[1]) and scores["policy_returns"] == {"agent": returns[1].mean()}


def test_policies_of_their_own_may_start_from_a_shared_one():
    job = pm.Job(Hands, {"agent": "ppo"}, steps=8, envs_per_worker=1, rollout_steps=8, eval_every=0, hidden=[4])
    with running(job, Path("shared")) as trainer:
        weights = learner_of(trainer, "agent").get_params()[1]
    with running(job.with_settings(policies={"*": "own"}), Path("apart")) as trainer:
        assert initialise_from(trainer, "shared")["scopes"] == ["player_0", "player_1"]
        np.testing.assert_equal(learner_of(trainer, "player_1").get_params()[1], weights)


def test_a_video_has_a_frame_for_each_step(cli):
    import imageio.v2 as imageio

    job = pm.Job(Hands, {"agent": Idle}, steps=4, rollout_steps=4, eval_every=0)
    job.run("run")
    assert cli("eval", "run", "--episodes", 1, "--video", "game.gif", job=job)[0] == 0
    assert [frame.max() for frame in imageio.mimread("game.gif", mode="L")] == [60, 120, 180, 240]


class Restless(Obedient):
    moves = 0

    def act(self, obs, ctx):
        self.moves += 1
        return super().act(obs, ctx)


def test_check_names_the_policy_that_is_wrong(cli):
    job = pm.Job(Shifts, {"boss": Obedient, "early": Restless, "late": Obedient})
    status, shown, _ = cli("check", job=job)
    assert status == 1 and shown.startswith("act: early: act() or a hook changes moves") and "boss" not in shown
    assert testing.check(Obedient, Turns, probes=False) == []
    assert [found.check for found in testing.check(Restless, Turns, probes=False)] == ["act"]
