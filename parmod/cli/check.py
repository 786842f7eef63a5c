"""The verb check."""

import traceback
from argparse import Namespace
from typing import Any

from parmod.cli.imported_classes import class_named, defined_classes
from parmod.cli.parser import assignments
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


def _subjects(
    arguments: Namespace, job: JobSpec | None, resolved: ResolvedJob | None
) -> tuple[list[ModuleRecipe], Any, dict[str, Any]]:
    """The modules to check, their env and its settings."""
    if job and resolved:
        recipes = [_with_job_settings(recipe, resolved.modules[scope]) for scope, recipe in job.modules.items()]
        return recipes, job.env, {name: getattr(resolved.config, name) for name in ENV_SETTINGS}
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


def _check_together(job: JobSpec, scopes: list[str], settings: dict[str, Any]) -> int:
    from parmod import testing

    findings = testing.check_job(job, **settings)
    who = f"The {len(scopes)} modules pass" if len(scopes) > 1 else f"{scopes[0]} passes"
    passed = f"{who} every check as a job. The probes are for an agent alone."
    print("\n".join(f"{finding.check}: {finding.message}" for finding in findings) or passed)
    return int(bool(findings))


def check(arguments: Namespace) -> int:
    given = assignments(arguments.set)
    job = arguments.job
    if job is None and arguments.agent is None and len(arguments.imported_jobs) == 1:
        job = arguments.imported_jobs[0]
    resolved = job and resolve(job)
    if resolved and any(part.is_called or part.view or part.spec for part in resolved.modules.values()):
        return _check_together(job, list(resolved.modules), given)
    subjects, env, settings = _subjects(arguments, job, resolved)
    names = [subject.name for subject in subjects]  # a typo is reported before TensorFlow loads

    from parmod import testing

    status = 0
    for name, subject in zip(names, subjects, strict=True):
        try:
            findings = testing.check(subject, env, probes=not arguments.no_probes, **settings | given)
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
