"""What agents are made of: ParallelModule, Agent, networks, distributions and returns."""

from parmod.system.imports import import_tensorflow

import_tensorflow()
