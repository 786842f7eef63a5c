"""Placements carry calls to workers and modules, and never change a result."""

import logging

from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.placements.base import Placement
from parmod.system import devices
from parmod.system.collectives import import_gloo
from parmod.utils import caller

logger = logging.getLogger(__name__)


def open_placement(resolved: ResolvedJob) -> Placement:
    from parmod.runtime.placements.ray_cluster import is_in_an_actor  # that file also runs as a program

    config = resolved.config
    if config.gpus and config.placement != "ray" and not is_in_an_actor():
        logger.warning("gpus is a request to Ray, which this job does not use. To insist on a GPU, set device=gpu.")
    if config.placed_learners > 1:
        import_gloo()  # so that a missing extra shows before anything starts
    elif config.learners > 1:
        logger.warning(
            "Inline, one process does the work of all learners. To run them side by side, add %s.",
            caller.assignment("placement", "process"),
        )
    has_children = config.placement == "process" or (config.placement, config.mode) == ("inline", "async")
    has_several_learners = len(resolved.modules) > 1 or config.placed_learners > 1
    learns_elsewhere = config.placement == "ray" or (has_children and has_several_learners)
    may_use_a_gpu = any(config.device_of(scope) != devices.CPU for scope in resolved.modules)
    if not may_use_a_gpu or (learns_elsewhere and caller.is_command_line()):
        devices.withhold_gpus()
    needs_a_child = may_use_a_gpu and devices.are_withheld() and config.placement != "ray"
    if has_children or needs_a_child:
        from parmod.runtime.placements.process import ProcessPlacement

        return ProcessPlacement(resolved, learns_in_driver=not needs_a_child)
    if config.placement == "ray":
        from parmod.runtime.placements.ray_actors import RayPlacement

        return RayPlacement(resolved)
    return Placement(resolved)
