"""The digests that a study's or a search's other processes must find for the user's code, which they import anew."""

import inspect
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader

from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.loop.code_digests import Digests, env_parts
from parmod.system.sources import is_users


def expected_elsewhere(code: Digests | None, resolved: ResolvedJob) -> Digests | None:
    """`code`, or None if an import hook, such as pytest's, has rewritten the code that this process holds."""
    env_factories = env_parts(resolved.env_name, resolved.make_env, vector=resolved.config.vector)[resolved.env_name]
    factories = [*env_factories, *(module.factory for module in resolved.modules.values())]
    modules = [inspect.getmodule(getattr(factory, "func", factory)) for factory in factories]
    loaders = [module.__spec__.loader for module in modules if module and module.__spec__ and is_users(module)]
    return code if all(isinstance(loader, SourceFileLoader) for loader in loaders) else None


def common_to_trials(code: Digests | None, searched: Iterable[str]) -> Digests | None:
    """The part of `code` that no searched setting can change by changing the env."""
    names = {key.removeprefix("job.").partition(".")[0] for key in searched}
    if code is None or names & {"preprocessors", "vector"}:
        return None
    return code | {"tables": {}} if "env_kwargs" in names else code
