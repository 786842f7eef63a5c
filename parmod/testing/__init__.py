"""Checks a module, as `parmod check` does. In pytest: `assert parmod.testing.check(MyAgent) == []`."""

from parmod.testing.checks import check
from parmod.testing.probes import ProbeEnv
from parmod.testing.stand_in import RandomAgent, stand_in_job
from parmod.testing.whole_job import check_job
from parmod.utils.findings import Finding

__all__ = ["Finding", "ProbeEnv", "RandomAgent", "check", "check_job", "stand_in_job"]
