"""MAPPO's central critic (Yu et al., 2022), which sees the whole env's state beside its own agent's observation."""

import tensorflow as tf

from parmod.modules.base import Batch
from parmod.modules.networks import Encoder
from parmod.modules.normalizer import Normalizer
from parmod.modules.training import encode
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.spaces import Spec


class StateEncoder(tf.Module):
    """Appends `size` features of the env's state to a critic's inputs. Unless it is `enabled`, there are none."""

    transient = ("size",)

    def __init__(self, spec: Spec, *, enabled: bool, normalize: bool) -> None:
        super().__init__()
        self.size = 0
        if not enabled:
            return
        if spec.state is None:
            raise UsageError("central_critic is for a policy in an env with several agents, and this env has one.")
        self.normalizer = Normalizer(spec.state, normalize)
        self.encoder = Encoder(self.normalizer.output_spaces())
        self.size = int(self._encode(Spec(spec.state, spec.action).zero_obs()).shape[1])

    def _encode(self, state: Nest) -> tf.Tensor:
        return encode(self.encoder, self.normalizer(state))

    def __call__(self, features: tf.Tensor, state: Nest) -> tf.Tensor:
        return tf.concat([features, self._encode(state)], 1) if self.size else features

    def update_statistics(self, rollout: Batch) -> None:
        """Merge the rollout's states into those that it standardises by."""
        if self.size:
            self.normalizer.update(rollout["state"])
