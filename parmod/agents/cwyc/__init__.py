"""Control What You Can (Blaes et al., 2019): many small modules that learn which things can be moved, and how."""

from parmod.agents.cwyc.coordinator import Coordinator
from parmod.agents.cwyc.layout import model_spec, model_view, policy_spec, policy_view
from parmod.agents.cwyc.planner import Planner
from parmod.agents.cwyc.selector import Selector
from parmod.agents.cwyc.subgoals import SubgoalGenerator
from parmod.agents.cwyc.surprise import Surprise

__all__ = [
    "Coordinator",
    "Planner",
    "Selector",
    "SubgoalGenerator",
    "Surprise",
    "model_spec",
    "model_view",
    "policy_spec",
    "policy_view",
]
