import re
from pathlib import Path

import numpy as np
import pytest

import parmod as pm
from parmod.agents import cwyc
from parmod.agents.cwyc.subgoals import so_far
from parmod.envs.builtin.boxes import Boxes
from parmod.graphs import canonical
from parmod.modules.base import Episode
from tests.support.hierarchies import Idle, small_cwyc_job
from tests.support.jobs import metrics
from tests.support.modules import recorder
from tests.support.trained import unbroken_run

SPEC = pm.Spec.from_env(Boxes())
GREEDY = pm.Context(greedy=True)


def test_so_far_agrees_with_a_loop():
    rng = np.random.default_rng(0)
    events, first, earlier = rng.random((30, 40)) < 0.1, rng.random((30, 40)) < 0.15, rng.random(40) < 0.5
    expected = [earlier]
    for happened, begins in zip(events, first, strict=True):
        expected.append(happened | (expected[-1] & ~begins))
    assert (so_far(events, first, earlier) == expected[1:]).all()


def steps(*rows):
    """One env's batch, from what differs in each step from a dull one of locomotion."""
    usual = {"task": 0, "subtask": 0, "last_link": 0, "previous_task": 0, "episode_steps": 2, "surprised": []}
    usual |= {"terminated": False, "truncated": False, "achieved": False, "reward": 0.0}
    filled = [usual | row | {"surprised": np.isin(range(5), row.get("surprised", []))} for row in rows]
    batch = {name: np.array([[row[name]] for row in filled]) for name in usual}
    marks = np.arange(len(rows), dtype=np.float32)[:, None, None, None] * np.ones((5, 2), np.float32)
    return batch | {"obs": {"task": batch["task"]}, "next_obs": {"positions": marks}, "entry": 100 + marks}


def test_the_planner_values_links_by_time_left_and_plans_backwards():
    def ended(before, task, time, is_success=True):
        end = {"terminated" if is_success else "truncated": True}
        return end | {"last_link": before, "task": task, "episode_steps": time}

    planner = cwyc.Planner("planner", SPEC)
    attempts = ended(0, 0, 10), ended(0, 1, 20), ended(0, 1, 100, False), ended(1, 1, 80), ended(1, 2, 40)
    surprises = {"subtask": 2, "surprised": [3, 1]}, {"subtask": 3, "surprised": [4]}
    planner.store_transitions(steps(*attempts, *surprises), pm.RoundInfo())
    links = {name: value for name, value in planner.train().items() if value}
    assert links == pytest.approx({"link_0_0": 0.9 / 2, "link_0_1": 0.8 / 3, "link_1_1": 0.2 / 2, "link_1_2": 0.6 / 2})
    assert [planner.plan(task, GREEDY) for task in range(5)] == [[0], [1, 0], [2, 1, 0], [3, 2, 1, 0], [4]]
    ctx = pm.Context(np.random.default_rng(0))
    plans = [planner.plan(2, ctx) for _ in range(2000)]
    assert all(len(set(plan)) == len(plan) for plan in plans)
    assert np.mean([plan[:2] != [2, 1] for plan in plans]) == pytest.approx(0.1 * 0.04 / 0.35, abs=0.008)


def test_the_selector_shares_out_steps_by_progress_and_surprise():
    selector = cwyc.Selector("selector", SPEC)
    attempts = [(0, True, 10), (1, True, 20), (1, False, 100), (4, False, 100)]
    episodes = tuple(Episode(0, 0.0, length, won, won, {"task": task}) for task, won, length in attempts)
    selector.store_transitions(
        steps({"surprised": [2], "terminated": True}, {"task": 1, "terminated": True}), pm.RoundInfo(episodes=episodes)
    )
    found = selector.train()
    worth = 0.1 * np.array([2 / 3, 1 / 3, 0.1, 0, 0]) + 0.1
    assert found["competence"] == pytest.approx(1.5 / 5)
    assert [found[f"share_{task}"] for task in range(5)] == pytest.approx(worth / worth.sum())
    time = selector.chances * [10, 60, 100, 100, 100]
    assert time / time.sum() == pytest.approx(worth / worth.sum())
    assert [selector.reset_options(pm.Context(greedy=True, env=env))["task"] for env in (3, 7)] == [3, 2]


def test_a_generator_labels_first_surprises_and_hand_overs_that_paid_off():
    generator, new = cwyc.SubgoalGenerator("subgoal_0_1", SPEC), {"episode_steps": 1}
    won = {"subtask": 1, "previous_task": 0, "achieved": True}
    generator.store_transitions(steps(new, {"surprised": [3]}, {"surprised": [1]}, {}), pm.RoundInfo())
    later = steps({"surprised": [1]}, won, new, won, new | {"subtask": 3, "surprised": [1]}, {})
    generator.store_transitions(later, pm.RoundInfo())
    assert generator.positives[:, 0].tolist() == [2, 103] and generator.negatives[:, 0].tolist() == [0, 1, 2]


@pytest.mark.without_xla
def test_a_generators_loss_and_the_relation_that_it_finds():
    generator, rng = cwyc.SubgoalGenerator("subgoal_0_1", SPEC), np.random.default_rng(0)
    assert generator.propose(np.zeros((5, 2)), [0]) is None
    generator.weights.assign(np.zeros((3, 45), np.float32))
    generator.weights[:, 1].assign([1.0, -2.0, 0.5])  # for the coordinates 0 and 2
    examples = np.zeros((2, 1, 32, 10), np.float32)
    examples[0, ..., 0], examples[1, ..., 2] = 0.5, 1.0
    assert generator._step(list(examples), 0.0) == pytest.approx((1 - np.exp(-0.5)) ** 2 + np.exp(-1.125) ** 2)

    generator = cwyc.SubgoalGenerator("subgoal_0_1", SPEC)
    generator.set_seed(0)
    generator.weights.assign(rng.normal(0, 1e-3, (3, 45)).astype(np.float32))
    generator.positives, generator.negatives = rng.uniform(-4, 4, (2, 200, 10)).astype(np.float32)
    generator.positives[:, :2] = generator.positives[:, 2:4] + (1, -1)
    for _ in range(20):
        generator._has_found = True
        generator.train()
    positions = rng.uniform(-4, 4, (5, 2))
    assert generator.propose(positions, [0]) == pytest.approx(positions[1] + (1, -1), abs=0.3)


def test_all_generators_compile_one_function(monkeypatch):
    names, register = [], canonical.register
    monkeypatch.setattr(canonical, "register", lambda *given: names.append(register(*given)) or names[-1])
    for before, after in [(0, 1), (3, 2)]:
        generator = cwyc.SubgoalGenerator(f"subgoal_{before}_{after}", SPEC)
        generator._step(list(np.zeros((2, 3, 32, 10), np.float32)), 0.1)
    assert len(names) == 2 and len(set(names)) == 1


def test_the_models_loss_and_threshold():
    config = cwyc.Surprise.Config(warmup_steps=100)
    model = cwyc.Surprise("model", cwyc.model_spec(SPEC), config)
    model.set_params({name: 0 * own if "net" in name else own for name, own in model.get_params()[1].items()})
    obs = {"positions": np.zeros((100, 1, 5, 2), np.float32), "touched": np.zeros((100, 1, 4), np.float32)}
    moved = {name: own.copy() for name, own in obs.items()}
    moved["positions"][:, 0, 0, 0], moved["positions"][0, 0, 1, 1], moved["touched"][0] = 0.5, -1, 1
    batch = {"obs": obs, "action": np.zeros((100, 1, 2), np.float32), "next_obs": moved, "reward": np.zeros((100, 1))}
    batch |= dict.fromkeys(("terminated", "truncated"), np.zeros((100, 1), bool))
    assert model.surprise(*model._rows_of(batch).values())[:2].tolist() == [0.5 + 1 + 4, 0.5]
    assert not model.annotate(batch)["surprised"].any()
    for _ in range(100):
        model.store_transitions(batch | model.annotate(batch), pm.RoundInfo(100))
    assert model.threshold[:2].ravel() == pytest.approx([0.55, 0.05, 0.05, 0.01 + 5 * np.sqrt(0.01 - 0.01**2)])
    assert np.argwhere(model.annotate(batch)["surprised"]).tolist() == [[0, 0, 1]]


class Straight(Idle):
    def act(self, obs, ctx):
        return {"action": np.clip(2 * obs[:, :2], -1, 1)}


class Unsurprised(pm.ParallelModule):
    def annotate(self, batch):
        return {"surprised": np.zeros((*batch["reward"].shape, 5), bool)}

    def store_transitions(self, batch, info):
        pass

    def train(self):
        pass


def scripted_modules():
    policy = pm.module(Straight, spec=cwyc.policy_spec, view=cwyc.policy_view)
    modules = {"agent": pm.module(cwyc.Coordinator, subgoals="given"), "model": Unsurprised, "selector": cwyc.Selector}
    modules |= {"planner": pm.module(cwyc.Planner, given=[0, 0, 1, 0, 0])}
    return modules | {f"policy_{task}": policy for task in range(5)}


def test_the_coordinator_follows_a_plan_with_scripted_policies():
    seen = []
    job = pm.Job("parmod/Boxes", scripted_modules() | {"log": recorder(seen)}, rollout_steps=1000)
    job.run("job", steps=1, eval_episodes=5, log_info={"heavy": "last", "random": "last"})
    [line], [(batch, _)] = metrics("job"), seen
    assert (line["eval_info/heavy"], line["eval_info/random"], line["info/heavy"]) == (1, 0, 1)
    is_heavy, subtask, achieved = batch["obs"]["task"][:, 0] == 2, batch["subtask"][:, 0], batch["achieved"][:, 0]
    assert subtask[is_heavy & achieved].tolist()[:6] == [0, 1, 2, 0, 1, 2]
    goes_on = ~batch["first"][1:, 0]
    assert (achieved[:-1] == (subtask[1:] != subtask[:-1]))[goes_on].all()
    assert (batch["last_link"][is_heavy] == 1).all() and (batch["previous_task"][subtask == 2] == 1).all()
    is_last = subtask == batch["obs"]["task"][:, 0]
    assert batch["subreward"][is_last] == pytest.approx(batch["reward"][is_last], abs=1e-5)


class Deaf(Boxes):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options={"task": 0})


class Impatient(Boxes):
    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, terminated or truncated, False, info


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        ("Pendulum-v1", {}, "needs a Dict observation"),
        (Deaf, {}, "must obey options"),
        (Impatient, {}, "terminated without success"),
        (Boxes, {"policy_3": None}, "needs the module policy_3"),
        (Boxes, {"agent": cwyc.Coordinator}, "needs the module subgoal_0_1"),
        (Boxes, {"policy_5": Idle}, "policy_5 would never be called"),
        (Boxes, {"model": None}, "needs the module pm.module.Surprise"),
        (Boxes, {"subgoal_0_5": cwyc.SubgoalGenerator}, "two of 0 to 4"),
        (Boxes, {"planner": pm.module(cwyc.Planner, given=[0, 0])}, "needs 5 tasks"),
        (Boxes, {"planner": pm.module(cwyc.Planner, given=[0, 2, 1, 0, 0])}, "in a circle"),
    ],
)
def test_slips_are_named(env, changes, message):
    modules = {scope: own for scope, own in (scripted_modules() | changes).items() if own}
    with pytest.raises(pm.UsageError, match=message):
        pm.Job(env, modules, rollout_steps=400, steps=1).run("job")


@pytest.mark.slow
@pytest.mark.parametrize(
    "placement",
    [pytest.param("inline", marks=pytest.mark.without_xla), pytest.param("process", marks=pytest.mark.long)],
)
def test_the_whole_job_has_one_digest_across_a_stop(placement):
    run = unbroken_run(small_cwyc_job(), every=1_000, placement="inline")
    run.assert_resumes_exactly(2_000, placement=placement, module_processes=2)
    logged = {re.sub(r"_\d_\d", "_J_I", key) for line in metrics("resumed") for key in line}
    page = (Path(__file__).parents[2] / "docs/agents/cwyc.md").read_text()
    assert {"competence", "subgoal_J_I/loss", "planner/link_J_I"} <= logged & set(re.findall(r"`(\S+?)`", page))
    assert {"model/loss", "policy_0/critic_loss"} <= logged
    assert pm.load("resumed").predict(Boxes().reset(seed=0)[0], ctx=pm.Context()).shape == (2,)
