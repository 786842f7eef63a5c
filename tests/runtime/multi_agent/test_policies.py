"""Which module plays which agent, the settings of each, and what is refused."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from pettingzoo.utils import BaseParallelWrapper

import parmod as pm
from parmod.envs.factory import canonical_env_name, is_registered
from parmod.runtime.config.resolved import resolve
from parmod.runtime.config.stored_settings import flat_settings
from parmod.runtime.config.summaries import given_settings
from parmod.system import imports
from tests.support.hierarchies import Idle
from tests.support.jobs import assert_resumes_exactly
from tests.support.teams import LISTENER, SPREAD, Central, Hands, Obedient, Shifts, Turns

ADVERSARY = "mpe2.simple_adversary_v3:parallel_env"
TINY = {"steps": 20, "rollout_steps": 10, "eval_every": 0, "tensorboard": False}


def played(env, modules, **settings):
    return {scope: own.agents for scope, own in resolve(pm.Job(env, modules, **settings)).modules.items()}


def test_who_plays_whom():
    assert played(SPREAD, {"agent": "ppo"}) == {"agent": ("agent_0", "agent_1", "agent_2")}
    assert played(ADVERSARY, {"agent": "ppo"}) == {"adversary": ("adversary_0",), "agents": ("agent_0", "agent_1")}
    by_name = {"agent": ("agent_0", "agent_1"), "adversary": ("adversary_0",)}
    assert played(ADVERSARY, {"agent": "ppo", "adversary": "dqn"}) == by_name
    assert played(Hands, {"agent": "ppo"}, policies={"*": "own"}) == {own: (own,) for own in Hands.possible_agents}
    assert played(ADVERSARY, {"agent": "ppo", "adversary": lambda scope: Idle(scope)}) == by_name
    patterns = {"*": "rest", "agent_*": "random", "agent_1": "one"}
    assert played(ADVERSARY, {"agent": "ppo"}, policies=patterns) == {"rest": ("adversary_0",), "one": ("agent_1",)}


def test_a_bare_setting_reaches_every_policy_that_has_it_and_a_scoped_one_wins():
    job = pm.Job(LISTENER, {"agent": pm.module("ppo", epochs=3)}, **{"speaker.lr": 0.1, "lr": 0.2, "agent.clip": 0.3})
    configs = [own.config for own in resolve(job.with_settings(listener={"gamma": 0.5})).modules.values()]
    assert [(own.lr, own.epochs, own.clip, own.gamma) for own in configs] == [(0.1, 3, 0.3, 0.8), (0.2, 3, 0.3, 0.5)]
    assert given_settings(job, {"lr": 1}) == {"speaker.lr": 0.1, "listener.lr": 0.2}
    mixed = resolve(pm.Job(LISTENER, {"speaker": "dqn", "listener": "ppo"}, lr=0.4, clip=0.1, n_step=2)).modules
    assert (mixed["speaker"].config.lr, mixed["listener"].config.lr, mixed["listener"].config.clip) == (0.4, 0.4, 0.1)
    assert (
        resolve(pm.Job(ADVERSARY, {"adversary": "dqn", "agent": "ppo"}, n_step=2)).modules["adversary"].config.n_step
        == 2
    )
    with pytest.raises(pm.UsageError, match=r"Write agents\.NAME"):
        resolve(pm.Job(ADVERSARY, {"agent": "ppo"}, **{"agent.lr": 0.1}))


class Delegating(Idle):
    delegates_to = ("late",)


@pytest.mark.parametrize(
    ("modules", "settings", "message"),
    [
        ({"boss": Idle, "early": Idle}, {}, "The agent late_2 has no policy. Give a module the scope 'late'"),
        ({"boss": Idle}, {}, "The agent early_1 has no policy"),
        ({"agent": Idle}, {"policies": {"boss_3": "agent"}}, "The agent early_1 has no policy. Add its name"),
        (
            {"agent": Idle},
            {"policies": {"*": "agent"}},
            r"early_1 and boss_3 cannot share the policy agent: the action_space of one is Discrete\(2\), and of",
        ),
        (
            {"agent": Idle},
            {"policies": {"*": "own", "bos_3": "x"}},
            "pattern in policies: 'bos_3'. Did you mean 'boss_3'",
        ),
        ({"a": Idle, "b": Idle}, {"policies": {"*": "a", "boss_3": "bb"}}, "scope in policies: 'bb'. Did you mean 'b'"),
        ({"agent": Idle}, {"policies": {"e*": "x", "*1": "y", "*": "own"}}, "both match early_1"),
        ({"agent": Idle}, {"policies": {"*": "../x"}}, "must be a letter followed by"),
        ({"agent": Idle}, {"policies": {"x": ["early_1"]}}, "Write policies.AGENT=NAME"),
        ({"agent": Idle}, {"policies": {"*": "random"}}, "nothing to train"),
        ({"agent": Idle}, {"teams": {"boss_3": "top"}}, "The agent early_1 has no team"),
        ({"boss": Idle, "early": Idle, "late": Idle, "spare": Idle}, {}, "The module spare plays no agent"),
        ({"agent": "ppo"}, {"bos.lr": 1}, "Unknown setting 'bos.lr'. Did you mean 'boss.lr'"),
        ({"agent": Idle}, {"best_by": "bos/eval_return", "eval_every": 10}, "Did you mean 'boss/eval_return'"),
        ({"agent": Idle}, {"policies": {"*": "own", "boss_3": "radnom"}}, "Did you mean 'random'"),
        ({"agent": Idle}, {"preprocessors": ["flatten"]}, "must be PettingZoo wrappers"),
        ({"agent": Idle}, {"policies": {"*": "own", "boss_3": "dqn"}}, "For other algorithms, write a job script"),
        ({"agent": Idle}, {"eval_policies": {"boss": "random"}}, r"in eval_policies: 'boss'.*write boss\*"),
        ({"agent": "td3"}, {}, "the policy of early_1: .* needs Box actions"),
        (
            {"boss": Delegating, "early": Idle, "late": Idle},
            {"policies": {"*": "late", "boss_3": "boss", "e*": "early"}},
            "Unknown scope in the delegates_to of boss: 'late'",
        ),
        ({"agent": pm.module(Idle, spec=lambda env: env)}, {}, "has the env's spaces"),
    ],
)
def test_refusals(modules, settings, message):
    with pytest.raises(pm.UsageError, match=message):
        pm.Job(Shifts, modules, **TINY | settings).run("run")
    assert not Path("run/job.json").exists()


def test_a_single_agents_job_refuses_what_is_for_several():
    for settings, message in (({"speaker.lr": 1}, "Unknown setting"), ({"central_critic": True}, "several agents")):
        with pytest.raises(pm.UsageError, match=message):
            pm.Job("CartPole-v1", {"agent": "ppo"}, **settings).run("run")


def test_a_resume_cannot_change_the_modules():
    pm.Job(Hands, {"agent": Idle}, **TINY).run("run")
    with pytest.raises(pm.UsageError, match="has the modules agent, and would now have player_0, player_1"):
        pm.Job(Hands, {"agent": Idle}, **TINY, policies={"*": "own"}).run("run", allow_changes=True)


def slipping(change):
    class Slipping(Hands):
        def step(self, actions):
            result = list(super().step(actions))
            change(self, result)
            return tuple(result)

    return Slipping


class Hoarding(Turns):
    def _accumulate_rewards(self):
        pass


class Immortal(Turns):
    def _was_dead_step(self, action):
        pass


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (slipping(lambda _, result: result[0].pop("player_1")), "gave no observation for 'player_1'"),
        (slipping(lambda _, result: result[1].update(player_2=1)), "'player_2'.*It must be in possible_agents"),
        (slipping(lambda _, result: result[1].update(player_0=None)), "paid 'player_0' the reward None"),
        (slipping(lambda _, result: result[1].update(player_0=np.nan)), "NaN or infinite reward"),
        (slipping(lambda _, result: result.__setitem__(2, False)), "must return its terminations as a dict by agent"),
        (slipping(lambda _, result: result[0].update(player_1=np.zeros(3))), "obs/agents/player_1, which must be"),
        (slipping(lambda _, result: result.pop()), r"step\(\) must return \(obs, reward"),
        (type("Nameless", (Hands,), {"possible_agents": []}), "possible_agents"),
        (type("Spaceless", (Hands,), {"action_space": Discrete(2)}), r"needs a method action_space\(agent\)"),
        (Immortal, "keeps 'b_2' in `agents` after its last step"),
        (Hoarding, "a_1 gets 0, and not 3"),
    ],
)
def test_an_envs_slips_are_named(env, message):
    with pytest.raises(pm.ParmodError, match=message):
        pm.Job(env, {"agent": Obedient}, **TINY).run("run")


def test_an_env_that_never_empties_its_agents_or_drops_them_without_a_word_ends_its_episodes(caplog):
    forgetful = slipping(lambda env, _: setattr(env, "agents", env.possible_agents))
    silent = slipping(lambda _, result: result[2].clear())
    for index, env in enumerate((forgetful, silent)):
        assert pm.Job(env, {"agent": Idle}, **TINY).run(f"run{index}").metrics["episode_length"].tolist() == [4]
        assert ("neither terminated nor truncated" in caplog.text) == (env is silent)


class Lingering(Shifts):
    def step(self, actions):
        self.agents = list(actions)
        result = super().step(actions)
        self.agents = sorted({*self.agents, "early_1"})
        return self._seen(self.possible_agents), *result[1:]


@pytest.mark.parametrize(
    ("env", "warning"),
    [(Lingering, "keeps an agent in `agents` whose"), (Turns, ""), (Shifts, "")],
)
def test_an_agent_that_lingers_is_warned_of(env, warning, caplog):
    pm.Job(env, {"agent": Obedient}, **TINY | {"steps": 100}).run("run")
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [warning in own for own in warnings] == [True] * bool(warning)


def test_copies_are_compared_by_what_was_given():
    shared = pm.Job(Hands, {"agent": "ppo"})
    apart = shared.with_settings(**{"policies.*": "own", "player_1.lr": 0.5})
    one, two = (flat_settings(resolve(job).stored()) for job in (shared, apart))
    assert {key for key in one | two if one.get(key) != two.get(key)} == {
        "lr",
        "player_0.lr",
        "player_1.lr",
        "policies.*",
    }


class Counting(Hands):
    """Its observations depend on the number of its episodes, which no replay can know."""

    episodes = 0

    def reset(self, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed + self.episodes)


class Saving(Counting):
    def get_state(self):
        return self.episodes, self.time, self.agents

    def set_state(self, state):
        self.episodes, self.time, self.agents = state


def test_an_envs_own_state_is_saved(caplog):
    assert_resumes_exactly(pm.Job(Saving, {"agent": Obedient}, **TINY, replay_envs=False), [10, 20], 50)
    hidden = itertools.count()  # no attribute, which a resume would restore
    secretive = type("Secretive", (Hands,), {"reset": lambda env, seed, options: Hands.reset(env, next(hidden))})
    job = pm.Job(secretive, {"agent": Obedient}, **TINY)
    job.run("run", steps=10)
    assert not job.run("run").exact and "Secretive could not be restored" in caplog.text


class Bonus(BaseParallelWrapper):
    episodes = 0

    def reset(self, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed + self.episodes)

    def get_state(self):
        return self.episodes

    def set_state(self, state):
        self.episodes = state


def test_so_is_that_of_a_wrapper_beneath_another():
    job = pm.Job(lambda: BaseParallelWrapper(Bonus(Hands())), {"agent": Obedient}, **TINY)
    assert_resumes_exactly(job, [10, 20], 50)


def test_a_stored_name_of_the_extra_does_not_put_the_current_folder_on_the_path():
    assert canonical_env_name(SPREAD) == SPREAD and str(Path.cwd()) not in sys.path


def test_overwriting_follows_no_stored_scope_out_of_the_folder():
    job, other = pm.Job(Hands, {"agent": Idle}, **TINY), Path("other/policy.json")
    other.parent.mkdir()
    other.touch()
    record = json.loads(Path(job.run("run"), "job.json").read_text())
    record["settings"]["modules"][str(other.parent.absolute())] = {"name": "Idle", "agents": ["x"]}
    Path("run/job.json").write_text(json.dumps(record))
    job.run("run", overwrite=True)
    assert other.exists()


def test_a_policy_without_a_batch_and_a_state_that_is_of_no_use_are_named(caplog):
    pm.Job(Turns, {"agent": Obedient}, **TINY, policies={"*": "own"}).run("run", steps=30)
    assert "b_2 has learned nothing" in caplog.text and "a_1 has learned" not in caplog.text
    for state, message in (({"a": 1}, "needs the env to have a state_space"), (np.float32([np.nan]), "infinite state")):
        env = type("Stateful", (Hands,), {"state": lambda _, state=state: state})
        with pytest.raises(pm.ParmodError, match=message):
            pm.Job(env, {"agent": Central}, **TINY).run("state", overwrite=True)


def test_module_and_factory_name_an_env_but_a_stored_name_imports_nothing_of_its_own(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_game.py").write_text(
        "from os import system\nfrom tests.support.teams import Hands\ndef make(): return Hands()\ntaxi = make"
    )
    pm.register_module("idle", Idle)
    assert cli("train", "idle", "my_game:make", "--jobdir", "run", "--steps", 64)[0] == 0
    assert all(map(is_registered, ["my_game:make", "my_game:Hands", SPREAD]))
    assert not any(map(is_registered, ["my_game:system", "my_game:taxi", "os:system", "mpe2.simple_v3:__loader__"]))
    imports.named.clear()
    for verb in ("eval", "resume"):
        status, _, error = cli(verb, "run", "--import", "my_game")
        assert status == 2 and "add --import my_game:make" in error
    assert cli("eval", "run", "--import", "my_game:make")[0] == 0
    assert [canonical_env_name(f"my_game:{name}") for name in ("taxi", "cartpole")] == ["my_game:taxi", "CartPole-v1"]
    assert "Did you mean 'make'" in cli("train", "idle", "my_game:mak")[2]
    assert "This version of mpe2 has mpe2.simple_spread_v3" in cli("train", "idle", "mpe2.simple_spread_v1:env")[2]
