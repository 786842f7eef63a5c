"""Runs jobs. From the top: trained, loop, placements, workers, checkpoints, config."""

from parmod.system.posix import require_posix

require_posix()
