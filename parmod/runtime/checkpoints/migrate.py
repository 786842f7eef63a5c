"""Upgrades what earlier versions stored, as it is read and after its checksum. No other file knows their formats.

Records, manifests and modules' files carry the `format` that they were written in. It covers the runtime and the
built-in modules, so that `state_version` is left to users' classes. Raise it with any new entry in a table below.
Every function here leaves today's data as it is, so it may be applied twice.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from parmod.runtime.config.stored_settings import IMPLIED, Stored, flatten
from parmod.utils import nest
from parmod.utils.errors import StateError

Data = dict[str, Any]
FORMAT = 11  # both releases wrote 1. Here the second is 2, as the `revision` in its manifests says.

# A job that was stored without one of these settings had this value, whatever the default is now.
_JOB_SETTINGS: Data = {
    "returns": "wrapped",
    "precision": "float32",
    "shards": 1,
    "learners": 1,
    "policies": {},
    "teams": {},
    "self_play": 0.0,
    "pool_size": 10,
    "pool_every": 10_000,
    "constraints": {},
    "probe_every": None,
    "probe_share": 0.5,
    "confirm_episodes": None,
    "dataset": None,
    "columns": {},
    "holdout": None,
    "module_processes": 0,
    "devices": {},
    "eval_env": None,
    "eval_env_kwargs": {},
    "eval_policies": {},
    "best_by": "eval_return",
    "best_mode": "max",
    "log_info": {},
    "tracker": [],
    "tracker_timeout": 30.0,
}
# The same for modules. An entry holds for every Config that inherits from the one named, and the nearest wins.
_MODULE_SETTINGS: dict[str, Data] = {
    "Agent.Config": {
        "model": "auto",
        "model_kwargs": {},
        "schedules": {},
        "schedule_steps": 0,
        "freeze": [],
        "beta1": 0.9,
        "beta2": 0.999,
        "weight_decay": 0.0,
        "memory": "none",
        "memory_size": 64,
        "previous_action": True,
        "previous_reward": False,
    },
    "OffPolicyAgent.Config": {
        "updates_per_step": None,
        "beta_steps": 0,
        "prefill": None,
        "sequence_length": 16,
        "burn_in": 4,
    },
    "NormalizationConfig": {"normalize_obs": False, "normalize_reward": False},
    "PPO.Config": {"central_critic": False, "kl_weight": 0.0},
    "PQN.Config": {"gap_weight": 0.0},
    "DQN.Config": {"epsilon": 1.0, "eval_epsilon": 0.0, "atoms": 0, "layer_norm": False, "huber": True},
    "SAC.Config": {"entropy_share": 0.7, "layer_norm": False},
    "TQC.Config": {"layer_norm": False},
    "TD3.Config": {"layer_norm": False, "saturation_weight": 0.0},
    "IQL.Config": {"normalize_reward": True},  # which now holds the scale that it had
    "CrossQ.Config": {"beta1": 0.5, "entropy_share": 0.7},
    "MuZero.Config": {"updates_per_step": None, "prioritized": True, "beta_steps": 0, "priority_floor": 1e-3},
    "ForwardModel.Config": {"updates_per_step": None, "model_kwargs": {}, "random_features": True, "ensemble": 5},
}
# The same for the flags that a job's policies need. The second release stored the first two among its settings.
_FLAGS: Data = {"obs_encoding": "bytes", "action_masks": "info"}
# Settings that are gone: the value that every job has now, and what that changes for a job which had another.
_REMOVED = {
    "kernels": ("tuned", "updates may round differently"),
    "episode_columns": (True, "batches have the columns first and carry"),
}
# What learns differently than up to each format.
_CHANGED_AFTER = {
    1: [
        *(change for _, change in _REMOVED.values()),
        "any next-step vector env loses no steps",
        "any Keras layers learn in training mode, with their regularisers and constraints, unless frozen",
        "any relabelled rewards are processed like the others",
    ],
}
_BEFORE_FORMAT_4 = "any normalisers keep other statistics"
_BEFORE_FORMAT_6 = "any large convolutions round differently"
_BEFORE_FORMAT_7 = "episodes go on from one batch to the next"
_SAME_IN_FORMAT_4 = ("dqn", "pqn", "sac", "td3", "tqc", "crossq", "lean_crossq", "muzero")  # which had none


def _filled(stored: Data, lacking: Data) -> Data:
    """Keeps the order of the stored keys, so that today's JSON is written back with the same bytes."""
    return stored | {key: value for key, value in lacking.items() if key not in stored}


def settings(stored: Stored, written_in: int = 1) -> Stored:
    """A job without `strict` began when what does not act only brought a warning, and must be able to go on.

    Only a module's class tells which built-in settings it inherits, so their table is passed on with the settings.
    """
    job = {name: value for name, value in stored["job"].items() if name not in _FLAGS and name not in _REMOVED}
    flags = {name: stored["job"].get(name, value) for name, value in _FLAGS.items()} | stored.get("flags", {})
    implied = {IMPLIED: _MODULE_SETTINGS} if written_in < FORMAT else {}
    return (
        stored | {"job": _filled(job, _JOB_SETTINGS), "flags": flags, "strict": stored.get("strict", False)} | implied
    )


def search_settings(flat: Mapping[str, Any], scopes: Iterable[str]) -> Stored:
    """A search keeps only the settings that affect learning, by dotted keys."""
    modules = {
        scope: {"config": {key.partition(".")[2]: value for key, value in flat.items() if key.startswith(f"{scope}.")}}
        for scope in scopes
    }
    return settings({"job": {key: value for key, value in flat.items() if "." not in key}, "modules": modules})


def record(stored: Data) -> Data:
    """A job.json. Without a list of what was given, any setting but `env_kwargs` may be from a retuned preset."""
    given = {"": [path for path, _ in flatten(stored["settings"]["job"]["env_kwargs"], "env_kwargs.")]}
    lacking: Data = {"given": given, "onednn": "default", "init_from": None, "asks_for_init_from": False, "error": None}
    lacking["preset"] = None  # unknown
    upgraded = {"format": FORMAT, "settings": settings(stored["settings"], stored.get("format", 1))}
    return _filled(stored, lacking) | upgraded


def manifest(stored: Data) -> Data:
    """`changed_since` lists what keeps a resume from the bits that the job would have had. It is never written.

    Nor is `changed_for_images`, which adds to it in a job on images or boards.
    """
    written_in, job = max(stored["format"], stored.get("revision", 1)), stored["settings"]["job"]
    changes = [change for last, changes in _CHANGED_AFTER.items() if written_in <= last for change in changes]
    changes += [change for name, (value, change) in _REMOVED.items() if job.get(name, value) != value]
    if written_in < 4 and any(kept["name"] not in _SAME_IN_FORMAT_4 for kept in stored["settings"]["modules"].values()):
        changes.append(_BEFORE_FORMAT_4)
    has_queues = any(kept.keys() & {"agents", "delegates_to"} for kept in stored["settings"]["modules"].values())
    if written_in < 7 and (has_queues or (job.get("dataset") and job["workers"] * job["envs_per_worker"] > 1)):
        changes.append(_BEFORE_FORMAT_7)
    upgraded = {"settings": settings(stored["settings"], written_in), "changed_since": changes}
    upgraded["changed_for_images"] = [_BEFORE_FORMAT_6] * (written_in < 6)
    lacking: Data = {"init_from": None, "dataset": None, "code": {}, "former_bests": [], "seconds": None}
    return _filled(stored, lacking) | upgraded


def job_state(state: Data) -> Data:
    """A checkpoint's _job.npz. Without `spaces`, loading needs the env. Without `seen`, a verdict needs the data."""
    averages = {"reports_success": "episode_success" in state["averages"]["sums"]} | state["averages"]
    lacking: Data = {"spaces": None, "mask_size": None, "module_spaces": {}, "own_steps": {}, "info_seen": []}
    return lacking | {"seen": None, "constraints": None} | state | {"averages": averages}


def module_state(saved: Data) -> Data:
    """A checkpoint's SCOPE.npz. Its statistics are upgraded once there is a module: see `earlier_statistics`."""
    feed = {"feed": _feed(saved["router"])} if "router" in saved else {}
    return {"format": 1, "settings": {}, "env_steps": 0} | saved | feed


def _feed(router: Data) -> Data:
    """Up to format 6, steps waited in each lane's queue, and then in whole sequences. All that had left was cut."""
    width, waiting, held, totals = router["shape"][2], list[tuple](), list[tuple](), []
    for steps, _ in router["lanes"]:
        waiting.append((None, _with_totals(steps, 0.0, 0)[0]))
    for lane, queue in enumerate(router["queues"]):
        steps, so_far = dict(queue["steps"] or {"reward": ()}), (queue["total_reward"], queue["length"])
        is_settled = steps.pop(":settled", None)
        count = len(steps["reward"]) - (queue["is_held"] if is_settled is None else not is_settled[-1:].all())
        if queue["is_held"] and count < len(steps["reward"]):
            held.append((lane, nest.rows_at(steps, slice(count, None))))
        if count:
            steps, so_far = _with_totals(nest.rows_at(steps, slice(count)), *so_far)
            waiting.append((lane, steps))
        totals.append(so_far)
    spares = [
        (lane, not (steps["terminated"] | steps["truncated"])[-1], len(steps["reward"])) for lane, steps in waiting
    ]
    columns = [(None if lane in dict(waiting) else lane, False, 0) for lane in range(width)]
    rows = nest.concatenate([steps for _, steps in waiting]) if waiting else None
    stream: Data = {"has_gaps": False, "is_cut": np.array([queue["is_cut"] for queue in router["queues"]]), "names": []}
    stream["held"] = (np.array(list(dict(held))), nest.concatenate([step for _, step in held])) if held else None
    batcher = {"rows": rows, "queues": columns + spares, "late_cuts": np.zeros(width, bool)}
    counts = {"own_steps": router["own_steps"], "totals": np.array(totals, float).T, "was_cut_late": False}
    return counts | {"unflagged": [], "stream": stream, "batcher": batcher}


def _with_totals(steps: Data, total_reward: float, length: int) -> tuple[Data, tuple[float, int]]:
    """Adds each row's return and length so far, and also returns those of the episode that is left open."""
    totals = []
    for reward, has_ended in zip(steps["reward"].tolist(), steps["terminated"] | steps["truncated"], strict=True):
        totals.append((total_reward + reward, length + 1))
        total_reward, length = (0.0, 0) if has_ended else totals[-1]
    returns, lengths = np.array(totals, float).T
    hidden = {":return": returns, ":length": lengths, ":is_split": np.zeros(len(totals), bool)}
    return steps | hidden, (total_reward, length)


def pool_version(
    version: Data, parts: Mapping[str, np.ndarray], known: Collection[str], always: Collection[str], others: Data
) -> Data:
    """An opponent whose replicas now get more weights. `parts` and `others` are today's, and it had those `known`.

    Its vector has no paths. It holds the parts in `always` and the attributes that a subclass's acting reads, which
    are those that fit its size and are nearest to it. The rest is fixed or never read, so today's values stand in.
    """
    stored, old_paths = np.asarray(version["vector"]), [path for path in parts if path in known]
    attributes = list(dict.fromkeys(path.partition("/")[0] for path in old_paths if path not in always))
    for count in range(len(attributes) + 1):
        choices = [
            [path for path in old_paths if path in always or path.partition("/")[0] in chosen]
            for chosen in itertools.combinations(attributes, count)
        ]
        if fitting := [paths for paths in choices if sum(parts[path].size for path in paths) == stored.size]:
            break
    else:
        raise StateError("The stored opponents of self-play do not fit the module. Set self_play=0 to go on without.")

    def joined(pieces: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.float32), *pieces])

    paths = min(fitting, key=lambda paths: np.abs(joined(parts[path] for path in paths) - stored).sum())
    ends = np.cumsum([parts[path].size for path in paths], dtype=int)
    pieces = dict(zip(paths, np.split(stored, ends), strict=False))
    return version | {"vector": joined((dict(parts) | pieces).values()), "others": others | version["others"]}


def collector_state(state: Data) -> Data:
    """A checkpoint's _workers.npz."""
    workers = [_worker_state(worker) for worker in state.get("workers", ())]
    return {"statistics": None, "env_attributes": []} | state | {"workers": workers}


def _worker_state(state: Data) -> Data:
    group = {"restart": 0, "info": {}} | state["envs"]
    count = len(group["ended"])
    if isinstance(group["envs"], dict):  # a native vector env
        lacking: Data = {"built_for": 0, "attributes": {}, "sub_env_attributes": [{}] * count}
        lacking |= {"statistics": ([], []), "sub_env_statistics": ([], [])}
        lacking["options"] = {"current": [None] * count, "steps": 0, "log": {}}
        surplus = _surplus(group.get("surplus", {}), count)
        group = {"filler": {}} | group | {"envs": lacking | group["envs"], "surplus": surplus}
    else:
        group["envs"] = [{"attributes": {}} | env for env in group["envs"]]
    return {"reward": None, "calls": None, "later_calls": {}} | state | {"envs": group}


def _surplus(state: Data, envs: int) -> Data:
    """Up to format 6, a vector env's waiting steps were `[time, envs, ...]`, and a column marked the real ones."""
    if "batcher" in state:
        return state
    steps = dict(state.get("steps") or {})
    is_real = steps.pop("__is_real__", np.zeros((0, envs), bool))
    rows, counts = nest.rows_at(steps, is_real.T.nonzero()[::-1]), is_real.sum(0)
    has_ended = (rows["terminated"] | rows["truncated"])[counts.cumsum() - 1] if rows else np.ones(envs, bool)
    queues = [(env, bool(counts[env] and not has_ended[env]), int(counts[env])) for env in range(envs)]
    batcher = {"rows": rows or None, "queues": queues, "late_cuts": np.zeros(envs, bool)}
    return {"batcher": batcher, "episodes": state.get("episodes", [])}


def first_code_digests(parts: Mapping[str, list[Any]]) -> Data:
    """The second release's digests of today's code. Checkpoints keep them, so that its runs can be told from edits."""
    from parmod.runtime.config.code_reader import CodeReader

    return {"version_1": {name: CodeReader().digest(values) for name, values in parts.items()}}


def comparable_parts(first: Data, second: Data) -> tuple[Data, Data]:
    """The digests of each part of the user's code, in a version that both have."""
    if first.get("version") == second.get("version"):
        return first["parts"], second["parts"]
    return first.get("version_1") or first["parts"], second.get("version_1") or second["parts"]
