"""A module's state, discovered by walking its attributes."""

from parmod.system.imports import import_tensorflow

import_tensorflow()
