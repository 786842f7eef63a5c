"""Rewrites the tables that these pages mark with a comment, from the source: settings, presets, recipes and the API."""

import functools
import re
from pathlib import Path

import griffe

import parmod as pm
from parmod.agents import cwyc
from parmod.cli.catalog import as_typed, describe_module, describe_settings
from parmod.modules.memory import ReplayMemoryConfig
from parmod.runtime.config.foreign_names import COUNTERPARTS
from parmod.runtime.config.job_config import JobConfig
from parmod.tuning.space import SearchConfig

ROOT = Path(__file__).parent.parent
SHARED_CONFIG, MEMORY_CONFIG = pm.Agent.Config, ReplayMemoryConfig
REPLAY_AGENTS = {"dqn": "DQN", "sac": "SAC", "tqc": "TQC", "td3": "TD3", "crossq": "CrossQ", "muzero": "MuZero"}
REPLAY_AGENTS |= {"tdmpc2": "TD-MPC2"}
AGENTS = {"ppo": "PPO", "pqn": "PQN"} | REPLAY_AGENTS
NETWORK_SETTINGS = {"lr", "anneal_steps", "gamma", "hidden"}
SHARED = {name: text for name, _, text in [*describe_settings(SHARED_CONFIG), *describe_settings(MEMORY_CONFIG)]}
REPLAY = {name: text for name, _, text in describe_settings(pm.OffPolicyAgent.Config)}
REPLAY = {name: text for name, text in REPLAY.items() if name not in NETWORK_SETTINGS | SHARED.keys()}


def table(head, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])


def module_rows(module):
    return describe_module(pm.lookup("module", module))[0]


def settings_table(topic):
    config = {"job": JobConfig, "search": SearchConfig}.get(topic)
    rows = describe_settings(config) if config else module_rows(topic)
    stated_elsewhere = (REPLAY if topic in REPLAY_AGENTS else {}) | (SHARED if topic in AGENTS else {})
    rows = [(f"`{name}`", value, text) for name, value, text in rows if stated_elsewhere.get(name) != text]
    return table(["Setting", "Default", "Meaning"], rows)


def config_table(config):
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
    agents = [{name: rest for name, *rest in module_rows(agent)} for agent in ("bc", "td3bc", "iql", "cql")]
    texts = {name: text for agent in agents for name, (_, text) in agent.items() if name not in REPLAY | SHARED}
    cells = [(f"`{name}`", *(agent.get(name, [""])[0] for agent in agents), text) for name, text in texts.items()]
    return table(["Setting", "BC", "TD3+BC", "IQL", "CQL", "Meaning"], cells)


def script(name):
    return f"```python\n{(ROOT / f'jobs/{name}.py').read_text()}```\n"


def replay_table():
    values = [{name: value for name, value, _ in module_rows(agent)} for agent in REPLAY_AGENTS]
    rows = [(f"`{name}`", *(agent.get(name, "") for agent in values), text) for name, text in REPLAY.items()]
    return table(["Setting", *REPLAY_AGENTS.values(), "Meaning"], rows)


def rounds_table():
    defaults = {name: value for name, value, _ in describe_settings(JobConfig)}
    changed = [{name: value for name, value, _ in describe_module(pm.lookup("module", agent))[1]} for agent in AGENTS]
    names = [name for name in defaults if any(name in preset for preset in changed)]
    rows = [(f"`{name}`", *((defaults | preset)[name] for preset in changed)) for name in names]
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
    rows = [(f"`{name}`", f"`{here}`" if here else "none", note) for name, (here, note) in COUNTERPARTS.items()]
    return table(["Stable-Baselines3 or its Zoo", "parmod", "Note"], rows)


@functools.cache
def public_modules():
    """Those that have an `__all__`, read from the source as the built site reads them."""
    paths = [path for path in ROOT.glob("parmod/**/*.py") if re.search(r"^__all__\b", path.read_text(), re.M)]
    paths = [path for path in paths if path.name != "tf_internals.py"]  # its list is of TensorFlow's private names
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in paths]
    package = griffe.load("parmod", search_paths=[ROOT], allow_inspection=False)
    return [package.modules_collection[name] for name in sorted(names)]


def signature(member):
    """The parameters of a function or a constructor without their types, or else the kind of name."""
    if not (member.is_class or member.is_function):
        return "constant" if member.name.isupper() else "type"
    parts, kinds = [], griffe.ParameterKind
    for parameter in list(member.parameters)[1 if member.is_class else 0 :]:
        if parameter.name.startswith("_"):
            continue
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        if parameter.kind is kinds.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        default = "..." if isinstance(parameter.default, griffe.Expr) else parameter.default  # only literals say much
        parts.append(stars + parameter.name + ("" if default is None or stars else f"={default}"))
    call = f"`({', '.join(parts)})`"
    return call if member.is_function else f"class {call}" if parts else "class"


def summary(member):
    return " ".join(member.docstring.value.partition("\n\n")[0].split()) if member.docstring else ""


def api_tables():
    """The built site expands each `:::` line into the full docstrings."""
    sections = []
    for module in public_modules():
        rows = [(f"`{name}`", signature(module[name]), summary(module[name])) for name in map(str, module.exports)]
        names = table(["Name", "Signature or kind", "Summary"], rows)
        sections.append(f"## {module.path}\n\n{names}\n::: {module.path}\n")
    return "\n".join(sections)


TABLES = {
    "api": api_tables,
    "settings": settings_table,
    "shared": lambda: config_table(SHARED_CONFIG),
    "memory": lambda: config_table(MEMORY_CONFIG),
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
    for path in ROOT.glob("docs/**/*.md"):
        path.write_text(with_tables(path.read_text()))
