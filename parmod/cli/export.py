"""The verb export."""

import typing
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from parmod.cli import tables
from parmod.cli.job_arguments import folder_of, open_trained
from parmod.cli.parser import assignments
from parmod.runtime.checkpoints.folder import EXPORT, EXPORTED, JobFolder
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.trained.export.formats import LITERT, ONNX, SAVED_MODEL
from parmod.runtime.trained.export.writing import (
    Export,
    Options,
    checked_models,
    measured_export,
    require_place,
    write_exports,
)
from parmod.runtime.trained.trained_job import Trained
from parmod.runtime.workers.limits import Cost
from parmod.state.live_settings import settings_read_by
from parmod.utils import limits
from parmod.utils.errors import UsageError, unknown
from parmod.utils.secrets import hidden
from parmod.utils.settings import convert, fields_of

_CONSTRAINTS = "constraints."


def export(arguments: Namespace) -> None:
    options, trained, settings = _options(arguments), _open_job(arguments), assignments(arguments.set)
    new_limits = {
        key.removeprefix(_CONSTRAINTS): settings.pop(key) for key in [*settings] if key.startswith(_CONSTRAINTS)
    }
    trained = _with_limits(trained, new_limits)
    folder, team = Path(arguments.out or Path(folder_of(arguments), EXPORT)), trained.resolved.team
    has_subfolders = team and len(team.scopes) > 1 and not (arguments.out and arguments.policy)
    policies = {
        policy.resolved.acting_scope if has_subfolders else "": policy for policy in trained.policies(arguments.policy)
    }
    exports = {}
    for name, policy in policies.items():
        require_place(folder / name, options.formats)
        try:
            exports[name] = _with_settings(policy, settings, options)
        except UsageError as error:
            if len(policies) == 1:
                raise
            raise UsageError(f"{name}: {error} For the others, give --policy NAME.") from None
    write_exports(folder, exports)
    for name, written in exports.items():
        _print_report(folder / name, written)


def _options(arguments: Namespace) -> Options:
    given = [name.lower() for text in arguments.format or () for name in convert("--format", text, tuple[str, ...])]
    for name in given:
        if name not in EXPORTED:
            raise UsageError(unknown("--format", name, EXPORTED) + " A .tflite file is litert." * ("lite" in name))
    formats = [name for name in EXPORTED if name in given] or ([LITERT] if arguments.int8 else [ONNX, SAVED_MODEL])
    if arguments.int8 and LITERT not in formats:
        raise UsageError("--int8 is for LiteRT. Add litert to --format.")
    episodes = convert("--episodes", arguments.episodes, int | None)
    if episodes is not None and (episodes == 1 or not 0 <= episodes <= limits.EPISODES):
        raise UsageError(f"--episodes must be 0, or from 2 to {limits.EPISODES:,}, not {episodes}.")
    return Options(formats, arguments.int8, episodes)


def _with_limits(trained: Trained, changes: Mapping[str, Any]) -> Trained:
    config = trained.resolved.config
    for key in changes:
        if key not in config.constraints:
            raise UsageError(unknown("constraint of this job:", key, config.constraints))
    changed = config.constraints | {
        key: convert(_CONSTRAINTS + key, text, float | None) for key, text in changes.items()
    }
    config = replace(config, constraints={key: limit for key, limit in changed.items() if limit is not None})
    return replace(trained, resolved=replace(trained.resolved, config=config))


def _print_report(folder: Path, written: Export) -> None:
    predict, formats = written.description["predict"], written.description["formats"]
    for model in written.models:
        size = f" ({len(model.data):,} bytes)" if model.data else ""
        print(f"Wrote {folder / EXPORTED[model.format]}{size}")
    if not predict["observations"]:
        return
    played = f" and {predict['episodes']:,} episodes" if "episodes" in predict else ""
    played += f", {predict['cut_episodes']} of them cut short" if "cut_episodes" in predict else ""
    print(f"\nMeasured on {predict['observations']:,} observations from the job's {predict['source']}{played}:")
    rows = {"predict": predict} | {model.title: formats[model.format] for model in written.models}
    cells = {title: _cells(measured) for title, measured in rows.items()}
    header = list(dict.fromkeys(name for row in reversed(cells.values()) for name in row))
    tables.print_table([["", *header], *([title, *map(row.get, header)] for title, row in cells.items())])


def _cells(measured: Mapping[str, Any]) -> dict[str, Any]:
    cells = {"agreement": f"{measured['agreement']:.2%}"} if "agreement" in measured else {}
    cells |= {"return": measured["mean_return"]} if "mean_return" in measured else {}
    cells |= {"return kept": f"{measured['return_kept']:.1%}"} if "return_kept" in measured else {}
    for key, cost in measured.get("constraints", {}).items():
        cells[f"{key} ≤ {cost['limit']:g}"] = f"{Cost.of_description(cost).estimate}, {cost['verdict']}"
    return cells


def _open_job(arguments: Namespace) -> Trained:
    """An export needs no env, so a script may also export another job, whose agent is registered."""
    stored = JobFolder.to_read(folder_of(arguments)).require_record()["settings"]
    is_other_job = arguments.job and arguments.folder and arguments.job.identity != JobSpec.identity_of(stored)
    return open_trained(Namespace(**vars(arguments) | {"job": None}) if is_other_job else arguments)


def _with_settings(policy: Trained, settings: Mapping[str, Any], options: Options) -> Export:
    """The policy's export with other values for settings that the agent reads while it acts."""
    if not settings:
        return measured_export(policy, *checked_models(policy, options), options)
    agent, scope = policy.agent, policy.resolved.acting_scope
    kinds, known = typing.get_type_hints(type(agent.config)), fields_of(type(agent.config))
    if unknown_names := [name for name in settings if name not in known]:
        raise UsageError(unknown(f"setting of {scope}:", unknown_names[0], known))
    changes = {name: convert(name, value, kinds[name]) for name, value in settings.items()}
    agent.config, module = replace(agent.config, **changes), policy.resolved.modules[scope]
    modules = policy.resolved.modules | {scope: replace(module, config=replace(module.config, **changes))}
    policy = replace(policy, resolved=replace(policy.resolved, modules=modules))
    with settings_read_by(agent) as read:
        checked = checked_models(policy, options)
    if unused := [name for name in settings if name not in read]:
        raise UsageError(f"{unused[0]} has no say in the export: {scope} does not read it while it acts.")
    export = measured_export(policy, *checked, options)
    return export._replace(description=export.description | {"settings": hidden(changes)})
