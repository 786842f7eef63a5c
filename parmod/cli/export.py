"""The verb export."""

import typing
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from parmod.cli.job_arguments import folder_of, open_trained
from parmod.cli.parser import assignments
from parmod.runtime.checkpoints.folder import EXPORT, JobFolder
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.trained.export import Export, checked_export, require_place, write_exports
from parmod.runtime.trained.trained_job import Trained
from parmod.state.live_settings import settings_read_by
from parmod.utils.errors import UsageError, unknown
from parmod.utils.settings import convert, fields_of


def export(arguments: Namespace) -> None:
    trained, settings = _open_job(arguments), assignments(arguments.set)
    folder, team = Path(arguments.out or Path(folder_of(arguments), EXPORT)), trained.resolved.team
    has_subfolders = team and len(team.scopes) > 1 and not (arguments.out and arguments.policy)
    policies = {
        policy.resolved.acting_scope if has_subfolders else "": policy for policy in trained.policies(arguments.policy)
    }
    exports = {}
    for name, policy in policies.items():
        require_place(folder / name)
        try:
            exports[name] = _with_settings(policy, settings)
        except UsageError as error:
            if len(policies) == 1:
                raise
            raise UsageError(f"{name}: {error} For the others, give --policy NAME.") from None
    for path in write_exports(folder, exports):
        print(f"Wrote {path}")


def _open_job(arguments: Namespace) -> Trained:
    """An export needs no env, so a script may also export another job, whose agent is registered."""
    stored = JobFolder.to_read(folder_of(arguments)).require_record()["settings"]
    is_other_job = arguments.job and arguments.folder and arguments.job.identity != JobSpec.identity_of(stored)
    return open_trained(Namespace(**vars(arguments) | {"job": None}) if is_other_job else arguments)


def _with_settings(policy: Trained, settings: Mapping[str, Any]) -> Export:
    """The policy's export with other values for settings that the agent reads while it acts."""
    if not settings:
        return checked_export(policy)
    agent, scope = policy.agent, policy.resolved.acting_scope
    kinds, known = typing.get_type_hints(type(agent.config)), fields_of(type(agent.config))
    if unknown_names := [name for name in settings if name not in known]:
        raise UsageError(unknown(f"setting of {scope}:", unknown_names[0], known))
    changes = {name: convert(name, value, kinds[name]) for name, value in settings.items()}
    agent.config, module = replace(agent.config, **changes), policy.resolved.modules[scope]
    modules = policy.resolved.modules | {scope: replace(module, config=replace(module.config, **changes))}
    policy = replace(policy, resolved=replace(policy.resolved, modules=modules))
    with settings_read_by(agent) as read:
        checked = checked_export(policy)
    if unused := [name for name in settings if name not in read]:
        raise UsageError(f"{unused[0]} has no say in the export: {scope} does not read it while it acts.")
    return checked
