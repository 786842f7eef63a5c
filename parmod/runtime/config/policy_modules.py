"""The modules of a job whose env has several agents: copies of its one acting module."""

from collections.abc import Mapping

from parmod.runtime.config.spec import ModuleRecipe
from parmod.runtime.config.stored_settings import Stored
from parmod.runtime.config.team import Team, template_of
from parmod.utils import caller
from parmod.utils.errors import UsageError


def with_copies(
    recipes: Mapping[str, ModuleRecipe], team: Team, able: list[str], stored: Stored | None
) -> tuple[dict[str, ModuleRecipe], dict[str, str]]:
    """The job's modules, with the policies in the template's place, and the template of each that is a copy."""
    template = template_of(team.roster, able)
    copies = {scope: str(template) for scope in team.scopes if scope not in recipes}
    modules: dict[str, ModuleRecipe] = {}
    for scope, recipe in recipes.items():
        names = (
            [policy for policy in team.scopes if policy in copies or policy == scope] if scope == template else [scope]
        )
        modules |= dict.fromkeys(names, recipe)
    if stored and modules.keys() != stored["modules"].keys():
        raise UsageError(
            f"This job has the modules {', '.join(stored['modules'])}, and would now have {', '.join(modules)}. Start "
            f"afresh, with another {caller.option('jobdir')}."
        )
    return modules, copies
