"""Placements carry calls to workers and modules, and never change a result."""

import logging

from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.placements.base import Placement

logger = logging.getLogger(__name__)


def open_placement(resolved: ResolvedJob) -> Placement:
    from parmod.runtime.placements.ray_cluster import is_in_an_actor  # that file also runs as a program

    config = resolved.config
    if config.gpus and config.placement != "ray" and not is_in_an_actor():
        logger.warning("gpus is a request to Ray, which this job does not use. To insist on a GPU, set device=gpu.")
    if config.placement == "process" or (config.placement, config.mode) == ("inline", "async"):
        from parmod.runtime.placements.process import ProcessPlacement

        return ProcessPlacement(resolved)
    if config.placement == "ray":
        from parmod.runtime.placements.ray_actors import RayPlacement

        return RayPlacement(resolved)
    return Placement(resolved)
