"""Runs jobs. From the top: trained, loop, placements, workers, checkpoints, config."""

from parmod.utils.system import require_posix

require_posix()
