"""What lets a critic judge by the whole env's state, where the actor sees only its own agent's observation."""

import tensorflow as tf

from parmod.modules.networks import Encoder
from parmod.modules.normalizer import Normalizer
from parmod.modules.training import encode
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.spaces import Spec


class StateReader(tf.Module):
    """Turns a state into `size` features, which go to the critic beside the agent's own."""

    transient = ("size",)

    def __init__(self, spec: Spec, normalize: bool) -> None:
        super().__init__()
        if spec.state is None:
            raise UsageError("central_critic is for a policy in an env with several agents, and this env has one.")
        self.normalizer, self.encoder = Normalizer(spec.state, normalize), Encoder(spec.state)
        self.size = int(self(Spec(spec.state, spec.action).zero_obs()).shape[1])

    def __call__(self, state: Nest) -> tf.Tensor:
        return encode(self.encoder, self.normalizer(state))
