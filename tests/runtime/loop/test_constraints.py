"""Constraints: each step's costs, the multipliers, and which checkpoints count as keeping the limits."""

import json
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box

import parmod as pm
from parmod.buffers import ReplayBuffer
from parmod.runtime.config.resolved import resolve
from parmod.runtime.loop.constraints import step_costs
from parmod.runtime.loop.multipliers import Controller, Spread
from parmod.runtime.workers.limits import Cost
from parmod.tuning.trials import Criterion
from tests.support.envs import TOLL_LIMITS, Ledger, SteeredTolls, Tolls, Walk
from tests.support.jobs import assert_resumes_exactly, metrics, small_job
from tests.support.modules import Linear
from tests.support.teams import self_play_job
from tests.support.tensor_envs import Corridor

NAN, COSTS = np.nan, "constraint_costs"
SEEN: list = []


class Dial(gym.Env):
    """A setting x earns `pay * x` and costs `shift + unit * x²`, with any noise."""

    observation_space, action_space = Box(0, 1, (1,)), Box(0, 1, (1,))

    def __init__(self, pay=1.0, unit=1.0, shift=0.0, noise=0.0):
        self.pay, self.unit, self.shift, self.noise = pay, unit, float(shift), noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        x, self.time = float(action[0]), self.time + 1
        cost = self.shift + self.unit * (x**2 + self.noise * self.np_random.normal())
        return np.float32([0]), self.pay * x, False, self.time == 2, {"cost": cost}


class Fitting(pm.Agent):
    """Sets the dial to the top of a parabola through its penalised rewards. It explores widely, at a high cost."""

    applies_penalty = True
    presets = {"*": {"envs_per_worker": 4, "rollout_steps": 4, "steps": 1600, "log_every": 16, "tensorboard": False}}

    def __init__(self, scope, spec):
        super().__init__(scope, spec)
        self.setting = np.ones(1)

    def act(self, obs, ctx):
        return {"action": np.tile(self.setting, (len(obs), 1)) if ctx.greedy else ctx.rng.uniform(0, 1, (len(obs), 1))}

    def store_transitions(self, batch, info):
        curve = np.polyfit(batch["action"].ravel(), info.penalty(batch)["reward"].ravel(), 2)
        self.setting[0] = max(np.linspace(0, 1, 1001), key=lambda x: np.polyval(curve, x))

    def train(self):
        pass


class Scripted(Fitting):
    """Takes the next of its `settings` in each round."""

    @dataclass(frozen=True)
    class Config:
        settings: tuple[float, ...] = pm.setting((0.3, 0.45, 0.4, 0.9), "one for each round")

    def __init__(self, scope, spec, config):
        pm.Agent.__init__(self, scope, spec, config)
        self.setting = tf.Variable([0.0])

    def act(self, obs, ctx):
        return {"action": np.tile(self.setting.numpy(), (len(obs), 1))}

    def greedy_action(self, obs, mask=None):
        return 0 * obs + self.setting

    def store_transitions(self, batch, info):
        self.setting.assign([self.config.settings[info.round - 1]])


class Watching(Linear):
    applies_penalty = True

    def store_transitions(self, batch, info):
        SEEN.append((batch, info.penalty))


def dial_job(agent=Fitting, limit=0.25, **settings):
    return small_job(Dial, agent, log_info={"cost": "mean"}, constraints={"cost": limit}, **settings)


def scripted_job(**settings):
    return dial_job(Scripted, **{"steps": 64, "eval_every": 16, "eval_episodes": 2} | settings)


@pytest.mark.parametrize(
    ("reduction", "expected", "carried"),
    [
        ("sum", [3, 0, 5, 1, 4, 2], NAN),
        ("mean", [3, 9, 5, 1, 4, 2], NAN),
        ("last", [3, 0, 2, -4, 4, -2], 2),
        ("max", [3, 0, 2, 0, 4, 0], 4),
        ("min", [3, 0, 0, -2, 4, -2], 2),
    ],
)
def test_a_steps_cost_by_each_reduction(reduction, expected, carried):
    values, ended = np.array([3, NAN, 5, 1, 4, 2])[:, None], (np.arange(6) == 3)[:, None]
    first, so_far = step_costs(values[:2], ended[:2], reduction, 9, np.array([NAN]))
    rest, so_far = step_costs(values[2:], ended[2:], reduction, 9, so_far)
    assert np.concatenate([first, rest]).ravel().tolist() == expected
    np.testing.assert_equal(so_far, [carried])


def test_the_penalty_of_a_batch():
    batch = {"reward": np.float32([10, 20]), COSTS: np.float32([[1, 0], [0, 3]])}
    assert pm.Penalty((4.0, 2.0), (0.25, 0.0))(batch)["reward"].tolist() == [7, 15]
    assert pm.Penalty()(batch) is batch
    with pytest.raises(pm.UsageError, match="must keep the column 'constraint_costs'"):
        pm.Penalty((1.0,), (0.0,))({"reward": batch["reward"]})


def test_a_buffer_applies_todays_penalty_to_every_step_of_a_return():
    steps, never = np.arange(3, dtype=np.float32)[:, None], np.zeros((3, 1), bool)
    columns = {"obs": steps, "next_obs": steps + 1, "action": steps, "reward": steps * 0 + 8, COSTS: steps[..., None]}
    buffer = ReplayBuffer(8, gamma=0.5, n_step=2, seed=0)
    buffer.add(columns | {"terminated": steps == 2, "truncated": never})
    for multiplier, expected in [(0.0, [12, 12, 8]), (2.0, [11, 8, 4]), (1.0, [11.5, 10, 6])]:
        buffer.penalty = pm.Penalty((multiplier,), (0.0,))
        sample = buffer.sample(32)
        assert sample["reward"].tolist() == np.take(expected, sample["index"]).tolist()
    sequences = buffer.sample_sequences(32, 2)
    assert (sequences["reward"] == 8 - sequences["obs"]).all()


@pytest.mark.parametrize(("clip_reward", "expected"), [(False, [[4], [-5.5]]), (True, [[0], [-1.5]])])
def test_an_on_policy_agent_clips_the_reward_and_not_the_penalty(clip_reward, expected):
    class Showing(pm.OnPolicyAgent):
        def learn_from_rollout(self, rollout, lr):
            return {"rewards": self.rollout_rewards(rollout)}

    agent = Showing("agent", pm.Spec.from_env(Walk()), Showing.Config(clip_reward=clip_reward))
    batch = {"reward": np.float32([[5], [-5]]), COSTS: np.float32([[[2]], [[1]]])}
    agent.store_transitions(batch, pm.RoundInfo(penalty=pm.Penalty((0.5,), (0.0,))))
    assert agent.train()["rewards"].tolist() == expected


def test_running_moments_equal_those_of_all_values():
    values, spread = np.random.default_rng(0).normal(300, 2, 100), Spread()
    for part in np.split(values, [1, 30]):
        spread.add(part)
    assert (spread.mean, spread.scale) == pytest.approx((values.mean(), values.std()))


def test_a_rare_cost_is_held_under_its_limit_on_average():
    rng, controller, chances = np.random.default_rng(0), Controller(), []
    for _ in range(2_000):
        chances.append(0.3 / (1 + 10 * controller.multiplier))
        controller.update((rng.random(20) < chances[-1]).astype(float).tolist(), 0.02, 1_000, 0.2)
    assert 0.008 < np.mean(chances[200:]) < 0.02 and controller.episodes_to_meet_the_worst(0.02) == 150


def test_a_verdict_needs_two_standard_errors():
    values = [1, None, 3, 1, 3]  # a mean of 2, and an error of 1 / sqrt(3); two more 3s would add 0.5
    verdicts = [Cost.of(limit, values).described()["verdict"] for limit in (0.8, 0.9, 3.6, 3.7)]
    assert verdicts == ["broken", "unknown", "unknown", "kept"]
    assert [Cost.of(0.002, [0] * count).described()["verdict"] for count in (1400, 1500)] == ["unknown", "kept"]
    assert str(Cost.of(347, [346.9, 346.96, 347.02])) == "346.960 ± 0.035 against a limit of 347"
    assert Cost.of(0.3, [float(np.float32(0.3))] * 2).is_kept() and not Cost.of(5, [1]).is_kept()


@pytest.mark.parametrize(("pay", "unit", "shift"), [(1, 1, 0), (5e3, 1e-3, 0), (1e-3, 20, 300), (1, 1, -2)])
def test_the_greedy_policy_finds_the_known_optimum_in_any_units(pay, unit, shift):
    """x² ≤ 1/4 gives x = 1/2, where the slope of the reward is `pay / unit` times that of the cost."""
    job = dial_job(limit=shift + unit / 4, env_kwargs={"pay": pay, "unit": unit, "shift": shift}, eval_every=0)
    assert pm.load(job.run("job"), job=job).setting[0] == pytest.approx(0.5, abs=0.01)
    last = metrics("job")[-1]
    assert last["multiplier/cost"] == pytest.approx(pay / unit, rel=0.03)
    assert (last["cost/cost"] - shift) / unit == pytest.approx(0.25, abs=0.01)


def test_a_mean_that_is_out_of_reach_does_not_make_it_pay_to_end_an_episode():
    """Steps at the policy's own level must cost nothing, or fewer of them would lower the penalty and not the mean."""
    SEEN.clear()
    dial_job(Watching, limit=300, env_kwargs={"shift": 340, "unit": 0}).run("job")
    batch, penalty = SEEN[-1]
    assert penalty.multipliers[0] > 0 and not penalty.of(batch[COSTS]).any()


def test_a_limit_that_does_not_bind_costs_nothing():
    dial_job(limit=1.5, steps=160, eval_every=0).run("job")
    assert {line["multiplier/cost"] for line in metrics("job")} == {0}


def test_the_best_checkpoint_is_the_best_that_keeps_the_limit(cli):
    job = scripted_job()
    assert job.run("job").best["env_steps"] == 32
    assert [line["eval_keeps_limits"] for line in metrics("job")] == [1, 1, 1, 0]
    assert "Constraint on cost: 0.81 against a limit of 0.25, broken" in cli("eval", "job", job=job)[1]
    assert pm.evaluate("job", best=True, episodes=300)["constraints"]["cost"]["verdict"] == "kept"
    assert pm.evaluate("job", best=True)["constraints"]["cost"]["verdict"] == "unknown"  # a rare cost may be unseen
    assert pm.evaluate("job", best=True, constraints={"cost": 0.1})["constraints"]["cost"]["verdict"] == "broken"
    assert "constraints" not in pm.evaluate("job", eval_max_steps=1)
    assert "constraints" not in pm.evaluate("job", log_info={"cost": "sum"})


def test_no_checkpoint_is_passed_off_as_the_best(cli):
    job = scripted_job(limit=0.01)
    assert "No checkpoint has kept the constraints" in cli("--jobdir", "job", job=job)[2]
    for verb in ("eval", "export"):
        status, _, errors = cli(verb, "job", "--best", job=job)
        assert status == 2 and "no evaluation has confirmed that it keeps cost at or under 0.01" in errors


def test_a_lucky_evaluation_confirms_nothing():
    job = scripted_job(settings=[0.53] * 4, env_kwargs={"noise": 0.3}, confirm_episodes=200)
    seeds = range(4)
    assert not any(job.run(f"job{seed}", seed=seed).best for seed in seeds)
    assert min(metrics(f"job{seed}")[-1]["eval_info/cost"] for seed in seeds) < 0.25


class Crashing(Dial):
    """One episode in 25 has a cost, whatever the action."""

    def __init__(self, is_silent=False):
        super().__init__()
        self.is_silent = is_silent

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {} if self.is_silent else {"cost": float(self.np_random.random() < 0.02)}


def crashing_job(limit, **settings):
    limits = {"log_info": {"cost": "sum"}, "constraints": {"cost": limit}}
    return small_job(Crashing, Scripted, steps=64, eval_every=16, eval_episodes=2, **limits | settings)


def test_a_rare_cost_is_not_overlooked():
    assert not any(crashing_job(0.01, seed=seed).run(f"job{seed}").best for seed in range(3))
    assert crashing_job(0.1).run("job").best


def test_an_env_that_does_not_give_the_cost_confirms_nothing(cli):
    job = crashing_job(0.5, eval_env_kwargs={"is_silent": True})
    assert not job.run("job").best
    assert pm.evaluate("job", episodes=300)["constraints"]["cost"]["verdict"] == "unknown"
    assert "missing from the env's info" in cli("export", "job", "--format=onnx", "--episodes", 5, job=job)[2]


def test_confirmations_of_a_looser_limit_do_not_count(cli):
    scripted_job(steps=32).run("job")
    assert not scripted_job(limit=0.1).run("job", allow_changes=True).best
    assert "no evaluation that confirmed" in cli("compare", "job")[2]


def test_probes_take_their_share_of_the_steps():
    class Counted(Tolls):
        def step(self, action):
            SEEN.append(None)
            return super().step(action)

    SEEN.clear()
    job = small_job(Counted, Linear, log_info={"toll": "sum"}, constraints={"toll": 3}, steps=4000, rollout_steps=200)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Linear, "applies_penalty", True)
        job.run("job")
    assert 5000 < len(SEEN) < 6200


def test_an_export_must_keep_the_limit(cli):
    job, short = scripted_job(), ["--format", "onnx", "--episodes"]
    job.run("job")
    for argv, message in [
        ([5], "does not keep its constraint on cost: 0.81 against a limit of 0.25"),
        ([0], "Without the env, nothing shows"),
        ([0, "--best", "--set", "constraints.cost=0.1"], "Without the env, nothing shows"),
        ([5, "--set", "constraints.cots=1"], "Did you mean 'cost'"),
    ]:
        status, _, errors = cli("export", "job", *short, *argv, job=job)
        assert status == 2 and message in errors
    for argv in ([0, "--best"], [5, "--set", "constraints.cost=none"], [5, "--best"]):
        status, output, _ = cli("export", "job", *short, *argv, job=job)
        assert status == 0
    assert "cost ≤ 0.25" in output and "0.2025" in output


def test_episodes_that_do_not_end_vouch_for_no_export(cli, monkeypatch):
    job = scripted_job()
    job.run("job")
    monkeypatch.setattr("parmod.runtime.workers.evaluation._ENDLESS", 1)
    status, _, errors = cli("export", "job", "--format", "onnx", "--episodes", 5, job=job)
    assert status == 2 and "did not end" in errors and "nothing shows that this checkpoint keeps" in errors


def test_compare_and_tune_go_by_the_last_confirmed_evaluation(cli):
    for seed, (careful, bold) in enumerate([([0.2, 0.4], [0.45, 0.9]), ([0.2, 0.3], [0.9, 0.9])]):
        for name, settings in {"careful": careful, "bold": bold}.items():
            job = scripted_job(steps=32, seed=seed)
            job.with_settings(settings=settings).run(f"runs/{name}{seed}")
    result = json.loads(cli("compare", "runs", "--json")[1])
    assert sorted(group["iqm"] for group in result["groups"]) == pytest.approx([0.6, 0.8, 0.9])
    assert list(result["over_limits"].values()) == [1] and "over limits" in cli("compare", "runs")[1]
    assert "no evaluation that confirmed" in cli("compare", "runs/bold1")[2]
    costs = json.loads(cli("compare", "runs/bold1", "--metric", "eval_info/cost", "--json")[1])
    assert costs["groups"][0]["iqm"] == pytest.approx(0.81)
    criterion = Criterion.of(resolve(scripted_job(eval_every=0)).config)
    assert [criterion.score(metrics(f"runs/bold{seed}")) for seed in (0, 1)] == [pytest.approx(0.9), None]


@pytest.mark.parametrize("vector", [False, True])
def test_batches_have_each_steps_costs(vector):
    def make(num_envs=None):
        return Ledger() if num_envs is None else gym.vector.SyncVectorEnv([Ledger] * num_envs)

    SEEN.clear()
    limits = {"log_info": {"even": "sum", "deep.t": "mean"}, "constraints": {"even": 5, "deep": {"t": 2}}}
    small_job(make, Watching, vector=vector, info_keys="t", envs_per_worker=2, steps=40, **limits).run("job")
    for batch, penalty in SEEN:
        assert batch[COSTS].tolist() == np.stack([batch["t"], 10 * batch["t"] * (batch["t"] % 2 == 0)], -1).tolist()
        assert penalty.allowances[0] >= 2 and penalty.allowances[1] == 0
    assert SEEN[0][1].multipliers == (0, 0) and min(SEEN[-1][1].multipliers) > 0


@pytest.mark.slow
@pytest.mark.without_xla
def test_so_have_those_of_a_tensor_env():
    class Showing(pm.ParallelModule):
        def store_transitions(self, batch, info):
            SEEN.append(batch[COSTS][..., 0] - batch["next_obs"]["place"])

        def train(self):
            pass

    SEEN.clear()
    shape = {"envs_per_worker": 2, "rollout_steps": 8, "steps": 32, "eval_every": 0, "hidden": [4], "epochs": 1}
    small_job(Corridor, "ppo", {"m": Showing}, log_info={"place": "sum"}, constraints={"place": 3}, **shape).run("job")
    assert np.unique(SEEN).tolist() == [1]  # the space starts at 1


@pytest.mark.slow
@pytest.mark.without_xla
@pytest.mark.parametrize(("env", "agent"), [(Tolls, "ppo"), (SteeredTolls, "td3")])
def test_a_constrained_job_resumes_exactly(env, agent):
    shape = {"envs_per_worker": 2, "rollout_steps": 10, "hidden": [4], "batch_size": 20, "eval_every": 0}
    shape |= {"epochs": 1} if agent == "ppo" else {"warmup_steps": 20, "updates_per_round": 1}
    limits = TOLL_LIMITS | {"constraints": {"toll": -0.1, "part.wear": -0.1}}
    assert_resumes_exactly(small_job(env, agent, **shape | limits), [60], 160)
    assert metrics("resumed")[-1]["multiplier/toll"] > 0
    loose = small_job(env, agent, anneal_steps=160, **shape | limits | {"constraints": {"toll": 9, "part.wear": 9}})
    weights = [pm.load(folder).get_params()[1] for folder in (loose.run("loose", steps=160), "resumed")]
    assert any((weights[0][name] != value).any() for name, value in weights[1].items() if "kernel" in name)


def test_only_the_limits_may_change_at_a_resume():
    dial_job(steps=32, eval_every=0).run("job")
    with pytest.raises(pm.UsageError, match="This would change what the job"):
        dial_job(limit=0.5, steps=48, eval_every=0).run("job")
    with pytest.raises(pm.UsageError, match="has constraints on the mean of cost, and only their limits can change"):
        dial_job(steps=48, eval_every=0).run("job", log_info={"cost": "sum"}, allow_changes=True)
    assert dial_job(limit=0.5, steps=48, eval_every=0).run("job", allow_changes=True).env_steps == 48


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (small_job(Dial, Fitting, constraints={"cost": 1}), "needs cost in log_info"),
        (dial_job().with_settings(constraints={"cots": 1}), "did you mean 'cost'"),
        (dial_job(limit="5%"), "constraints.cost must be a number"),
        (small_job(Dial, Fitting, probe_share=0.1), "no constraints, so probe_share is not used"),
        (dial_job(eval_max_steps=1), "would hide an episode's later costs"),
        (dial_job(Linear), "Linear does not take constraints"),
        (dial_job(lambda scope, spec: Linear(scope, spec, Linear.Config())), "Linear does not take constraints"),
        (dial_job("sac", prefill="log.npz"), "no dataset and no prefill"),
        (self_play_job().with_settings(constraints={"cost": 1}), "not for teams"),
        (small_job(Dial, Fitting, log_info={"cots": "sum"}, constraints={"cots": 1}), "no step of Dial has had it"),
        (dial_job(env_kwargs={"shift": "inf"}, steps=16), "Dial gave an infinite 'cost'"),
    ],
)
def test_what_cannot_be_kept_is_refused(job, message):
    with pytest.raises(pm.ParmodError, match=message):
        job.run("job")
