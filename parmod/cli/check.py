"""The verb check."""

import traceback
from argparse import Namespace
from typing import Any

from parmod.cli.imported_classes import class_named, defined_classes
from parmod.cli.parser import added_modules, assignments
from parmod.runtime.config.job_config import ENV_SETTINGS
from parmod.runtime.config.resolved import ResolvedJob, ResolvedModule, resolve
from parmod.runtime.config.spec import JobSpec, ModuleRecipe, module
from parmod.utils import registry
from parmod.utils.errors import ParmodError, UsageError, unknown


def _with_job_settings(recipe: ModuleRecipe, resolved: ResolvedModule) -> ModuleRecipe:
    """The recipe with the settings that the job gave its module, except those that would make a check long."""
    from parmod.testing.stand_in import SIZES

    given = {name: getattr(resolved.config, name) for name in resolved.given if name not in SIZES}
    return module(recipe.source, **dict(recipe.settings) | given)


def _env_settings(resolved: ResolvedJob) -> dict[str, Any]:
    return {name: getattr(resolved.config, name) for name in ENV_SETTINGS}


def _subjects(
    arguments: Namespace, job: JobSpec | None, resolved: ResolvedJob | None
) -> tuple[list[ModuleRecipe], Any, dict[str, Any]]:
    """The modules to check, their env and its settings."""
    if job and resolved:
        recipes = [_with_job_settings(recipe, resolved.modules[scope]) for scope, recipe in job.modules.items()]
        return recipes, job.env, _env_settings(resolved)
    classes, name = defined_classes(arguments, "module"), arguments.agent
    if name is None:
        # A base class that the file builds on need not work by itself.
        leaves = [cls for cls in classes.values() if not any(cls in other.__mro__[1:] for other in classes.values())]
        if not leaves:
            raise UsageError("Name a module to check, or give --import a file that defines a ParallelModule.")
        return list(map(module, dict.fromkeys(leaves))), None, {}
    if not ((cls := class_named(arguments, "module", name)) or registry.canonical_name("module", name)):
        raise UsageError(unknown("agent or module", name, [*registry.names("module"), *classes]))
    return [module(cls or name)], arguments.env and (class_named(arguments, "env", arguments.env) or arguments.env), {}


def _check_together(job: JobSpec, resolved: ResolvedJob, settings: dict[str, Any], *, probes: bool) -> int:
    """The whole job, and then the agent with only what it reads, for its carry and the probes."""
    from parmod import testing

    findings, scopes = testing.check_job(job, **settings), list(resolved.modules)
    passed = f"The {len(scopes)} modules pass" if len(scopes) > 1 else f"{scopes[0]} passes"
    passed += " every check as a job."
    if _has_other_spaces(resolved):
        passed += " The probes are for an agent alone."
    elif not findings:
        try:
            findings = _check_agent_apart(job, resolved, settings, probes=probes)
            passed += " The agent also passes the probes." * probes
        except Exception as error:  # as when it needs another module's column. The job as a whole has run.
            passed += (
                f" The agent's carry and the probes were not checked, since without the others it raises {error!r}."
            )
    print("\n".join(f"{finding.check}: {finding.message}" for finding in findings) or passed)
    return int(bool(findings))


def _has_other_spaces(resolved: ResolvedJob) -> bool:
    return any(part.is_called or part.view or part.spec for part in resolved.modules.values())


def _check_agent_apart(job: JobSpec, resolved: ResolvedJob, given: dict[str, Any], *, probes: bool) -> list:
    from parmod import testing

    scopes = resolved.with_all_read([resolved.acting_scope])
    recipes = {scope: _with_job_settings(job.modules[scope], resolved.modules[scope]) for scope in scopes}
    agent, absent = recipes.pop(resolved.acting_scope), resolved.modules.keys() - set(scopes)
    settings = _env_settings(resolved) | {key: value for key, value in given.items() if key.split(".")[0] not in absent}
    findings = testing.check(agent, job.env, probes=probes, beside=recipes, **settings)
    return [testing.Finding(found.check, f"{resolved.acting_scope}: {found.message}") for found in findings]


def check(arguments: Namespace) -> int:
    given = assignments(arguments.set)
    added = {scope: class_named(arguments, "module", name) or name for scope, name in added_modules(arguments).items()}
    job = arguments.job
    if job is None and arguments.agent is None and len(arguments.imported_jobs) == 1:
        job = arguments.imported_jobs[0]
    job = job and job._with_modules(added)
    resolved = job and resolve(job)
    if resolved and (len(resolved.modules) > 1 or _has_other_spaces(resolved)):
        return _check_together(job, resolved, given, probes=not arguments.no_probes)
    subjects, env, settings = _subjects(arguments, job, resolved)
    names = [subject.name for subject in subjects]  # a typo is reported before TensorFlow loads

    from parmod import testing

    status = 0
    for name, subject in zip(names, subjects, strict=True):
        try:
            findings = testing.check(subject, env, probes=not arguments.no_probes, beside=added, **settings | given)
        except ParmodError:
            raise
        except Exception:  # from the user's code; it must not hide the other modules' results
            traceback.print_exc()
            hint = "" if env else f" That was on the probe env. To use your own, run: parmod check {name} ENV"
            print(f"{name} raised the exception above.{hint}")
            status = 1
            continue
        print(
            "\n".join(f"{name}, {finding.check}: {finding.message}" for finding in findings)
            or f"{name} passes every check."
        )
        status |= bool(findings)
    return status
