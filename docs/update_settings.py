"""Rewrites the tables that these pages mark with a comment, from the Config classes, presets and recipes."""

import re
from pathlib import Path

import parmod as pm
from parmod.agents import cwyc
from parmod.cli.catalog import as_typed, describe_module, describe_settings
from parmod.modules.open_agent import OpenConfig
from parmod.modules.sequence_replay import ReplayMemoryConfig
from parmod.runtime.config.foreign_names import COUNTERPARTS
from parmod.runtime.config.job_config import JobConfig
from parmod.tuning.space import SearchConfig

REPLAY_AGENTS = {"dqn": "DQN", "sac": "SAC", "tqc": "TQC", "td3": "TD3", "crossq": "CrossQ", "muzero": "MuZero"}
AGENTS = {"ppo": "PPO", "pqn": "PQN"} | REPLAY_AGENTS
NETWORK_SETTINGS = {"lr", "anneal_steps", "gamma", "hidden", "model"}
REPLAY = {name: text for name, _, text in describe_settings(pm.OffPolicyAgent.Config) if name not in NETWORK_SETTINGS}
SHARED = {name: text for name, _, text in [*describe_settings(OpenConfig), *describe_settings(ReplayMemoryConfig)]}


def table(head, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])


def own_rows(module):
    return describe_module(pm.lookup("module", module))[0]


def settings_table(topic):
    config = {"job": JobConfig, "search": SearchConfig}.get(topic)
    rows = describe_settings(config) if config else own_rows(topic)
    stated_elsewhere = (REPLAY if topic in REPLAY_AGENTS else {}) | (
        SHARED if topic in AGENTS.keys() - {"muzero"} else {}
    )
    rows = [(f"`{name}`", value, text) for name, value, text in rows if stated_elsewhere.get(name) != text]
    return table(["Setting", "Default", "Meaning"], rows)


def shared_table(config=OpenConfig):
    return table(["Setting", "Default", "Meaning"], [(f"`{name}`", *rest) for name, *rest in describe_settings(config)])


def cwyc_table():
    classes = {"agent": cwyc.Coordinator, "selector": cwyc.Selector, "planner": cwyc.Planner}
    classes |= {"subgoal_*": cwyc.SubgoalGenerator, "model": cwyc.Surprise}
    inherited = [*describe_settings(pm.lookup("module", "forward_model").Config)]
    rows = [
        (f"`{scope}.{row[0]}`", *row[1:])
        for scope, cls in classes.items()
        for row in describe_settings(cls.Config)
        if cls is not cwyc.Surprise or row not in inherited
    ]
    return table(["Setting", "Default", "Meaning"], rows)


def offline_table():
    rows = [{name: rest for name, *rest in own_rows(agent)} for agent in ("bc", "td3bc", "iql")]
    texts = {name: text for own in rows for name, (_, text) in own.items() if name not in REPLAY | SHARED}
    cells = [(f"`{name}`", *(own.get(name, [""])[0] for own in rows), text) for name, text in texts.items()]
    return table(["Setting", "BC", "TD3+BC", "IQL", "Meaning"], cells)


def script(name):
    return f"```python\n{(Path(__file__).parent.parent / f'jobs/{name}.py').read_text()}```\n"


def replay_table():
    values = [{name: value for name, value, _ in own_rows(agent)} for agent in REPLAY_AGENTS]
    rows = [(f"`{name}`", *(own.get(name, "") for own in values), text) for name, text in REPLAY.items()]
    return table(["Setting", *REPLAY_AGENTS.values(), "Meaning"], rows)


def rounds_table():
    defaults = {name: value for name, value, _ in describe_settings(JobConfig)}
    changed = [{name: value for name, value, _ in describe_module(pm.lookup("module", agent))[1]} for agent in AGENTS]
    names = [name for name in defaults if any(name in own for own in changed)]
    rows = [(f"`{name}`", *((defaults | own)[name] for own in changed)) for name in names]
    return table(["Setting", *AGENTS.values()], rows)


def presets_table(agent):
    patterns = {}
    for pattern, preset in pm.lookup("module", agent).presets.items():
        if pattern != "ProbeEnv" and (pattern != "*" or agent not in AGENTS):  # or else the settings' tables hold it
            text = " ".join(f"`{name}={as_typed(value)}`" for name, value in flattened(preset))
            patterns.setdefault(text, []).append(f"`{pattern}`")
    return table(["Env", "Settings"], [(", ".join(names), text) for text, names in patterns.items()])


def flattened(preset):
    for name, value in preset.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", item) for key, item in value.items())
        else:
            yield name, value


def names_table():
    rows = [(f"`{name}`", f"`{ours}`" if ours else "none", note) for name, (ours, note) in COUNTERPARTS.items()]
    return table(["Stable-Baselines3 or its Zoo", "parmod", "Note"], rows)


TABLES = {
    "settings": settings_table,
    "shared": shared_table,
    "memory": lambda: shared_table(ReplayMemoryConfig),
    "cwyc": cwyc_table,
    "offline": offline_table,
    "recipe": lambda name: script(f"recipe_{name}"),
    "script": script,
    "replay": replay_table,
    "rounds": rounds_table,
    "presets": presets_table,
    "names": names_table,
}


def with_tables(page):
    def rewrite(match):
        return f"{match[1]}\n\n{TABLES[match[2]](*filter(None, [match[3]]))}\n<!-- end -->"

    return re.sub(r"(<!-- (?!end)(\w+)(?:: (\w+))? -->).*?<!-- end -->", rewrite, page, flags=re.S)


if __name__ == "__main__":
    for path in Path(__file__).parent.rglob("*.md"):
        path.write_text(with_tables(path.read_text()))
