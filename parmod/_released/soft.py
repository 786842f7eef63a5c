"""The base that SAC and CrossQ once shared."""

from parmod.agents.sac import SAC, SoftConfig


class SoftAgent(SAC):
    """A subclass adds a `critic` that returns two values, and a compiled `_step(batch, lr)`."""

    Config = SoftConfig  # type: ignore[assignment]
    presets = {}
    _takes_discrete = False

    def _build_critics(self, beta1: float) -> None:
        pass
