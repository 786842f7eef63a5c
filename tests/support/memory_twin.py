"""A built-in agent's memory in plain NumPy, one step of one env at a time."""

import numpy as np
from scipy.special import expit


def cell(params, path, inputs, state):
    kernel, recurrent, bias = (params[f"{path}/{name}"] for name in ("kernel", "recurrent_kernel", "bias"))
    size = len(recurrent)
    x, h = (inputs @ kernel + bias).reshape(-1, size), (state[:size] @ recurrent).reshape(-1, size)
    if len(x) == 3:
        keep, reset = expit(x[:2] + h[:2])
        return keep * state + (1 - keep) * np.tanh(x[2] + reset * h[2])
    admit, keep, new, show = x + h
    kept = expit(keep) * state[size:] + expit(admit) * np.tanh(new)
    return np.concatenate([expit(show) * np.tanh(kept), kept])


def head(params, path, inputs, activation=lambda x: np.maximum(x, 0)):
    """With one hidden layer."""
    hidden = activation(inputs @ params[f"{path}/0/kernel"] + params[f"{path}/0/bias"])
    return hidden @ params[f"{path}/1/kernel"] + params[f"{path}/1/bias"]


def recall(params, path, obs, action, reward, state):
    """The head's inputs and the next state. `action` is the previous one, as the memory is to see it."""
    state = cell(params, path, np.concatenate([obs, action, [np.sign(reward) * np.log1p(abs(reward))]]), state)
    return np.concatenate([obs, state[: len(params[f"{path}/recurrent_kernel"])]]), state
