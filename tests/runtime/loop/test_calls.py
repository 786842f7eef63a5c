import dataclasses
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import parmod as pm
from parmod.runtime.config.resolved import resolve
from parmod.runtime.trained.trained_job import Trained
from parmod.testing import check_job
from tests.support.hierarchies import Clock, Idle, Keeper, options_job
from tests.support.jobs import assert_resumes_exactly, metrics
from tests.support.modules import recorder
from tests.support.streams import episodes_in

SHAPE = {"workers": 2, "envs_per_worker": 2, "rollout_steps": 3, "steps": 600, "eval_every": 0, "log_every": 1}


class Masked(Clock):
    def action_masks(self):
        return np.array([True, self.time % 2 == 0])


def dice(obs, salt):
    """A number from 0 to 10 that follows from an observation, so that the twin can work it out too."""
    return (np.asarray(obs, int) ** 2 @ (7, 5, 3 + salt) + salt + np.asarray(obs, int).prod(-1)) % 11


def caller(act, scopes=("sub",)):
    class Caller(Idle):
        delegates_to = scopes

        def reset_options(self, ctx):
            return {"name": ctx.env}

        def act(self, obs, ctx):
            act(obs, ctx)
            return super().act(obs, ctx)

    return Caller


def calling(act, sub=Keeper, **settings):
    return pm.Job(Clock, {"agent": caller(act), "sub": sub}, **SHAPE | settings)


def erratic(holds):
    def act(obs, ctx):
        is_called, is_held = dice(obs, 0) < 6, dice(obs, 1) < holds
        for hold in (False, True):
            ctx.call("sub", -obs, is_called & (is_held == hold), first=dice(obs, 2) == 0, hold=hold)

    def view(batch):
        terminated = batch["terminated"] | (dice(batch["next_obs"], 3) == 0)
        return {"next_obs": -batch["next_obs"], "reward": 2 * batch["reward"], "terminated": terminated}

    return calling(act, pm.module(Keeper, view=view, spec=lambda env: env.with_spaces(num_envs=2)))


def slow_twin(name, holds, length):
    """One env's steps of `sub` in the erratic job, worked out one at a time."""
    env, steps, is_over = Clock(), [], True
    for _ in range(length):
        if is_over:
            obs, is_ongoing, is_held, lasts = env.reset(options={"name": name})[0], False, False, False
        if is_called := dice(obs, 0) < 6:
            first = not is_ongoing or dice(obs, 2) == 0
            if first and steps:
                steps[-1]["truncated"] = not steps[-1]["terminated"]
            count = 0 if first else steps[-1]["carry"] + 1
            steps.append(
                {"obs": (-obs).tolist(), "first": first, "carry": count, "action": (count + 1) % 2, "reward": 0}
            )
            is_held, lasts = dice(obs, 1) < holds, True
        is_ongoing = is_called or (is_ongoing and is_held)
        obs, reward, terminated, truncated, _ = env.step(0)
        is_over = terminated or truncated
        if lasts:
            terminated = terminated or dice(obs, 3) == 0
            steps[-1] |= {
                "next_obs": (-obs).tolist(),
                "terminated": terminated,
                "truncated": is_over and not terminated,
            }
            steps[-1]["reward"] += 2 * reward
            lasts = is_held and not terminated
    return steps


@pytest.mark.parametrize("holds", [0, 5, 11])
def test_a_called_module_gets_exactly_its_own_steps(holds):
    erratic(holds).run("job")
    keeper = Trained.open("job", job=erratic(holds)).modules["sub"]
    assert {batch["reward"].shape for batch in keeper.batches} == {(3, 2)}
    assert [info.env_steps for info in keeper.infos] == [6 * (n + 1) for n in range(len(keeper.infos))]
    got = {tuple(row["obs"]): row for episode in episodes_in(keeper.batches) for row in episode}
    for name in range(4):
        expected = slow_twin(name, holds, 130)[:-1]
        assert len(expected) > 50
        for before, step in itertools.pairwise(expected):
            row = got[tuple(step["obs"])]
            step = step | {"first": step["first"] or (before["terminated"] and row["first"])}  # if it changed columns
            assert {key: row[key] for key in step} == step
    for episode in episodes_in(keeper.batches):
        assert [row["carry"] - episode[0]["carry"] for row in episode] == list(range(len(episode)))


def test_a_called_module_counts_its_own_steps_and_stretches():
    job = calling(lambda obs, ctx: ctx.call("sub", obs, (obs[:, 0] == 3) & (obs[:, 2] < 2)))
    job.run("job")
    keeper, lines = Trained.open("job", job=job).modules["sub"], metrics("job")
    assert [batch["seen_steps"].min() for batch in keeper.batches] == [0, 0]  # though three envs never call it
    assert {own[1:4] for info in keeper.infos for own in info.episodes} == {(1 + 2, 2, False)}
    assert lines[0]["sub/step_share"] == 2 / 12 and {line.get("sub/stretch_return") for line in lines} == {None, 3}


def test_an_episode_that_is_cut_to_fill_the_columns_is_reported_whole():
    modules = {"agent": caller(lambda obs, ctx: ctx.call("sub", obs, [0])), "sub": Keeper}
    job = pm.Job("Acrobot-v1", modules, env_kwargs={"max_episode_steps": 100}, **SHAPE)
    job.run("job", workers=1, envs_per_worker=4, steps=1600)
    keeper = Trained.open("job", job=job).modules["sub"]
    assert min(map(len, episodes_in(keeper.batches))) < 100
    assert {episode[1:4] for info in keeper.infos for episode in info.episodes} == {(-100, 100, False)}


def test_a_first_hand_over_between_two_rounds_reaches_cut_episodes_and_later_ones_the_batch():
    class Told(Keeper):
        cuts = ()

        def cut_episodes(self, envs):
            self.cuts = (*self.cuts, (len(self.batches), envs.tolist()))

    job = calling(lambda obs, ctx: ctx.call("sub", obs, obs[:, 2] < 3), Told, workers=1, envs_per_worker=1, steps=120)
    job.run("job", rollout_steps=1)
    told = Trained.open("job", job=job).modules["sub"]
    assert told.cuts == ((3, [True]),) and {len(episode) for episode in episodes_in(told.batches[3:])} == {3}


def test_a_module_that_is_always_called_gets_the_jobs_batch_in_the_same_round():
    seen = []
    job = pm.Job(Clock, {"agent": caller(lambda obs, ctx: ctx.call("sub", obs)), "sub": Keeper, "all": recorder(seen)})
    job.run("job", **SHAPE | {"steps": 48})
    for own, (batch, _) in zip(Trained.open("job", job=job).modules["sub"].batches, seen, strict=True):
        assert all((own[name] == batch[name]).all() for name in ("obs", "reward", "next_obs", "terminated", "first"))
        assert (own["truncated"] == batch["truncated"]).all()


def test_a_called_module_may_call_another_and_indices_keep_their_order():
    class Middle(Idle):
        delegates_to = ("leaf",)

        def act(self, obs, ctx):
            ctx.call("leaf", obs, obs[:, 0] == 3)
            return {"action": np.zeros(len(obs), int), "name": obs[:, 0]}

    def act(obs, ctx):
        assert ctx.call("sub", obs, [3, 1])["name"].tolist() == [3, 1]

    job = pm.Job(Clock, {"agent": caller(act), "sub": Middle, "leaf": Keeper}, **SHAPE)
    job.run("job", workers=1, envs_per_worker=4, steps=240)
    batch = Trained.open("job", job=job).modules["leaf"].batches[0]
    assert (batch["obs"][..., 0] == 3).all() and (batch["reward"] == batch["next_obs"][..., 2]).all()


@pytest.mark.parametrize("lag", [0, 1])
def test_waiting_steps_and_carries_resume_exactly(lag):
    assert_resumes_exactly(erratic(5).with_settings(lag=lag), [12, 84], 240)


def assert_columns_are_unbroken(batches):
    for episode in episodes_in(batches):
        assert [row["next_obs"] for row in episode[:-1]] == [row["obs"] for row in episode[1:]]


def test_a_resume_with_other_envs_joins_no_steps_across_the_break():
    erratic(11).run("job", steps=84)
    erratic(11).run("job", steps=240, workers=1, allow_changes=True)
    assert_columns_are_unbroken(Trained.open("job", job=erratic(11)).modules["sub"].batches)


def test_masks_reach_only_modules_with_the_envs_actions():
    class Obedient(Keeper):
        def act(self, obs, ctx):
            return super().act(obs, ctx) | {"had_mask": np.full(len(obs), ctx.mask is not None)}

    agent = caller(lambda obs, ctx: [ctx.call(scope, obs) for scope in "ab"], ("a", "b"))
    other = pm.module(Obedient, spec=lambda env: env.with_spaces(action=Discrete(2)))
    job = pm.Job(Masked, {"agent": agent, "a": Obedient, "b": other}, **SHAPE | {"steps": 12})
    job.run("job")
    [same], [own] = (Trained.open("job", job=job).modules[scope].batches for scope in "ab")
    assert same["had_mask"].all() and same["next_mask"][:, 0, 1].tolist() == [False, True, False]
    assert not own["had_mask"].any() and not {"mask", "next_mask"} & own.keys()


def test_a_view_is_private_and_cannot_hide_an_episodes_end():
    plain, viewed = [], []

    def view(batch):
        batch["reward"] = -batch["reward"]
        times = {name: batch[name][..., 2:].astype(float) for name in ("obs", "next_obs")}
        return times | {"terminated": np.zeros_like(batch["terminated"])}

    own = pm.module(recorder(viewed).source, view=view, spec=lambda env: env.with_spaces(Box(0, 99, (1,))))
    pm.Job(Clock, {"agent": Idle, "own": own, "plain": recorder(plain)}, **SHAPE).run("job", rollout_steps=20, steps=1)
    [(seen, _)], [(batch, _)] = viewed, plain
    assert seen["obs"].dtype == np.float32 and (seen["obs"] == batch["obs"][..., 2:]).all()
    assert (seen["reward"] == -batch["reward"]).all() and batch["reward"].min() == 1 and batch["terminated"].any()
    assert (seen["truncated"] == batch["terminated"] | batch["truncated"]).all()


def call_all(obs, ctx):
    ctx.call("sub", obs)


def narrow(env):
    return env.with_spaces(Box(0, 1, (1,)))


class Annotating(Idle):
    def annotate(self, batch):
        return {"reward": batch["reward"] + 1}


def beside(other):
    return pm.Job(Clock, {"agent": Idle, "other": other}, **SHAPE)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (calling(lambda obs, ctx: ctx.call("sup", obs)), "Did you mean 'sub'"),
        (pm.Job(Clock, {"agent": caller(call_all, ()), "sub": Idle}), "needs 'sub' in the delegates_to"),
        (pm.Job(Clock, {"agent": caller(call_all, "sub"), "sub": Idle}), "must be a tuple"),
        (pm.Job(Clock, {"agent": caller(call_all, ("subs_*",)), "sub": Idle}), "delegates_to of agent: 'subs_"),
        (calling(lambda obs, ctx: ctx.call("sub", obs[:1], [0])), "for every env, shaped"),
        (calling(lambda obs, ctx: ctx.call("sub", obs, [1, 1])), "different indices below 2"),
        (calling(lambda obs, ctx: ctx.call("sub", obs, [True])), "2 booleans"),
        (calling(lambda obs, ctx: [ctx.call("sub", obs), ctx.call("sub", obs)]), "same row twice"),
        (calling(lambda obs, ctx: ctx.call("sub", obs + 1)), "view must return the 'next_obs'"),
        (
            calling(lambda obs, ctx: ctx.call("sub", obs[:, :1]), pm.module(Idle, spec=narrow)),
            "'next_obs' does not fit",
        ),
        (calling(lambda obs, ctx: ctx.call("sub", obs, hold=ctx.first)), "one boolean for all rows"),
        (calling(call_all, pm.module(Idle, spec=lambda env: env.with_spaces(action=Box(0, 1)))), "sub.act.. returned"),
        (calling(call_all, "task_selector"), "does not subclass Agent"),
        (pm.Job("CartPole-v1", {"agent": caller(call_all), "sub": Idle}, vector=True), "takes no reset_mask"),
        (pm.Job(Clock, {"agent": pm.module(Idle, spec=narrow)}), "has the env's spaces"),
        (beside(pm.module(Idle, spec=narrow)), "'obs' does not fit"),
        (beside(pm.module(Idle, spec=Box(0, 1))), "takes it as a function"),
        (beside(pm.module(Idle, spec=lambda env: Box(0, 1))), "must return a Spec"),
        (beside(pm.module(Idle, spec=lambda env: env.with_spaces(num_envs=1))), "sees all 4 envs"),
        (beside(pm.module(Idle, view=lambda batch: None)), "must return a dict"),
        (beside(pm.module(Idle, view=lambda batch: {"reward": batch["obs"]})), r"the shape \(3, 4, 3\), not \(3, 4\)"),
        (beside(pm.module(Idle, view=lambda batch: {"reward": batch["reward"] * np.nan})), "NaN or infinite 'reward'"),
        (beside(pm.module(Annotating, view=lambda batch: {"reward": -batch["reward"]})), "would reach every module"),
        (beside("sac").with_settings(lr=1), "It is a setting of other: write other.lr"),
        (beside(Idle).with_settings(**{"expert_*.lr": 1}), "matches no scope"),
    ],
)
def test_slips_are_named(job, message):
    with pytest.raises(pm.ParmodError, match=message):
        job.run("job")


def test_a_called_module_annotates_its_own_batches():
    class Bonus(Annotating, Keeper):
        pass

    [batch] = kept(
        pm.Job(Clock, {"agent": caller(call_all), "sub": Bonus, "all": recorder(seen := [])}, **SHAPE), steps=1
    )
    assert (batch["reward"][:, 0].tolist(), seen[0][0]["reward"][:, 0].tolist()) == ([2, 3, 4], [1, 2, 3])


def test_a_view_that_contradicts_the_call_is_reported():
    view = pm.module(Idle, view=lambda batch: {"obs": batch["obs"] + 1, "next_obs": batch["next_obs"] + 1})
    calling(call_all, view).run("job", steps=36)
    assert Path("job/job.log").read_text().count("another 'obs' than it was called with") == 1


@pytest.mark.parametrize(("name", "meant"), [("rewards", "reward"), ("done", "terminated"), ("reward_bonus", None)])
def test_a_views_misspelt_column_is_refused_unless_the_real_one_comes_too(name, meant):
    if meant:
        with pytest.raises(pm.UsageError, match=f"adds the column '{name}', and leaves '{meant}' as it is"):
            beside(pm.module(Idle, view=lambda batch: {name: batch["reward"]})).run("misspelt", steps=36)

    def view(batch):
        return {name: batch["reward"]} | ({meant: batch[meant].copy()} if meant else {})

    assert beside(pm.module(Idle, view=view)).run("job", steps=36).status == "finished"


def test_settings_may_still_be_called_spec_and_view_and_take_patterns():
    class Older(Idle):
        Config = dataclasses.make_dataclass("Config", [("view", str, "top"), ("spec", int, 0)], frozen=True)

    job = pm.Job(Clock, {"agent": pm.module(Older, view="side", spec=2), "a_1": Older, "a_2": Older})
    modules = resolve(job.with_settings(**{"a_*.spec": 5, "a_2.spec": 6})).modules.values()
    assert [(own.config.view, own.config.spec) for own in modules] == [("side", 2), ("top", 5), ("top", 6)]


@pytest.mark.slow
@pytest.mark.without_xla
def test_built_in_agents_as_manager_and_experts_train_load_and_evaluate(cli):
    job = options_job(eval_every=200, eval_episodes=1)
    pm.register("module", "Options", job.modules["agent"].source)
    job.run("job")
    [line] = metrics("job")
    assert {"manager/loss", "expert_0/critic_loss", "expert_1/value_loss"} <= line.keys()
    assert line["expert_0/step_share"] + line["expert_1/step_share"] == pytest.approx(1)
    assert json.loads(cli("eval", "job", "--json", "--episodes", 1)[1])["mean_length"] == 23
    assert "gives manager a spec" in cli("resume", "job", "--steps", 400)[2]
    assert "calls other modules" in cli("export", "job")[2]
    agent, ctx, obs = pm.load("job"), pm.Context(), np.ones((8, 3))
    for _ in range(2):
        assert agent.predict(obs, ctx=ctx, greedy=False, reward=np.zeros(8)).shape == (8, 1)
    assert (ctx.carry["left"] == 1).all()


def test_predict_does_not_forget_a_called_modules_carry():
    class Passing(Idle):
        delegates_to = ("sub",)

        def act(self, obs, ctx):
            return ctx.call("sub", obs)

    job = pm.Job(Clock, {"agent": Passing, "sub": Keeper}, **SHAPE | {"steps": 1})
    job.run("job")
    agent, ctx = pm.load("job", job=job), pm.Context()
    assert [agent.predict(np.zeros(3), ctx=ctx, first=first) for first in (None, None, None, True)] == [1, 0, 1, 1]
    with pytest.raises(pm.UsageError, match="sub has a carry"):
        agent.predict(np.zeros(3))


def test_check_runs_the_modules_together(cli):
    class Counting(Keeper):
        calls = 0

        def act(self, obs, ctx):
            self.calls += 1
            return super().act(obs, ctx)

    def drifting(batch, rounds=[]):  # noqa: B006
        rounds.append(0)
        return {"reward": batch["reward"] * len(rounds)}

    assert cli("check", job=erratic(5))[:2] == (
        0,
        "The 2 modules pass every check as a job. The probes are for an agent alone.\n",
    )
    [found] = check_job(calling(call_all, Counting))
    assert found.message.startswith("sub: act() or a hook changes calls")
    [found] = check_job(calling(call_all, pm.module(Keeper, view=drifting)))
    assert "sub (batches" in found.message


@pytest.mark.slow
@pytest.mark.parametrize("local_workers", [1, 2])
def test_async_mode_joins_only_steps_that_follow_each_other(local_workers):
    job = erratic(5).with_settings(mode="async", steps=240, local_workers=local_workers)
    job.run("job")
    batches = Trained.open("job", job=job).modules["sub"].batches
    assert len(batches) > 3
    assert_columns_are_unbroken(batches)


def kept(job, scope="sub", **options):
    job.run("job", **options)
    return Trained.open("job", job=job).modules[scope].batches


def test_a_leaf_gets_the_envs_masks_and_rewards_whoever_calls_it():
    class Leaf(Keeper):
        def act(self, obs, ctx):
            return super().act(obs, ctx) | {"saw_mask": ctx.mask, "saw_reward": ctx.reward}

    middle = pm.module(caller(call_all), spec=lambda env: env.with_spaces(action=Discrete(3)))
    agent = caller(lambda obs, ctx: [ctx.call(s, obs, obs[:, 2] % 2 == n) for n, s in enumerate("ab")], ("a", "b"))
    [batch] = kept(pm.Job(Masked, {"agent": agent, "a": middle, "b": middle, "sub": Leaf}, **SHAPE | {"steps": 12}))
    assert (batch["saw_mask"] == batch["mask"]).all() and batch["saw_reward"][:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("initial", "step"), [(0, 0.5), (0.0, np.full(2, 0.5)), (None, 0.5)])
def test_a_called_modules_carry_may_change_its_type_spread_out_or_begin_late(initial, step):
    class Adding(Keeper):
        def initial_carry(self):
            return initial

        def act(self, obs, ctx):
            so_far = np.zeros(len(obs)) if ctx.carry is None else ctx.carry.reshape(len(obs), -1)[:, 0]
            ctx.carry = np.add.outer(so_far, step)
            return {"action": np.zeros(len(obs), int), "so_far": so_far}

    [batch] = kept(calling(call_all, Adding, steps=12))
    assert batch["so_far"][:, 0].tolist() == [0, 0.5, 1] and ("carry" in batch) == (initial is not None)


def test_an_edited_view_or_spec_is_reported_and_its_new_column_arrives():
    def some(obs, ctx):
        ctx.call("sub", obs, dice(obs, 0) < 6)

    calling(some, steps=60).run("job")
    edited = pm.module(Keeper, view=lambda batch: {"bonus": batch["reward"]}, spec=lambda env: env)
    assert "bonus" in kept(calling(some, edited), allow_changes=True)[-1]
    log = Path("job/job.log").read_text()
    assert all(text in log for text in ("the view of sub has been edited", "the spec of sub has", "column 'bonus'"))


def test_loading_takes_no_called_module_for_the_agent_and_keeps_its_steps():
    class Boss(Idle):
        delegates_to = ("sub",)

        def act(self, obs, ctx):
            seen.extend(ctx.call("sub", obs, (obs[:, 2] == 0) & ctx.first).get("seen_steps", ()))
            return super().act(obs, ctx)

    seen, job = [], pm.Job(Clock, {"boss": Boss, "sub": Keeper}, **SHAPE)
    own_steps = 12 * len(kept(job))
    seen.clear()
    pm.load("job", job=job).predict(np.zeros(3), ctx=pm.Context())
    pm.evaluate("job", episodes=1, job=job)
    assert seen == [own_steps] * 2 and 0 < own_steps < 600
    pm.register("module", "Keeper", Keeper)
    with pytest.raises(pm.UsageError, match="'Boss', which is not registered"):
        pm.load("job")


def test_check_waits_for_rare_calls_and_names_modules_without_any():
    class Broken(Idle):
        def train(self):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        check_job(calling(lambda obs, ctx: ctx.call("sub", obs, ctx.first), Broken))
    [found] = check_job(calling(lambda obs, ctx: None))
    assert found.message.startswith("sub filled no batch")
