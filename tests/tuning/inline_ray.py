"""Runs a search's actors in the driver, since each real one takes seconds to import TensorFlow."""

import contextlib
import functools
from types import SimpleNamespace

import cloudpickle
import pytest
from ray import exceptions


def _copied(value):
    return cloudpickle.loads(cloudpickle.dumps(value))


class _Actor:
    def __init__(self, cls, *arguments, **keywords):
        self.instance = cls(*_copied(arguments), **keywords)

    def __getattr__(self, method):
        def remote(*arguments, **keywords):
            return functools.partial(getattr(self.instance, method), *_copied(arguments), **keywords)

        return SimpleNamespace(remote=remote)


class InlineRay:
    """The part of Ray's API that a search uses. Values are copied as between processes, and a call runs in `get`."""

    exceptions = exceptions

    def remote(self, cls):
        return SimpleNamespace(options=lambda **_: SimpleNamespace(remote=functools.partial(_Actor, cls)))

    def wait(self, calls, num_returns=1, timeout=None):
        return calls[:num_returns], calls[num_returns:]

    def get(self, call):
        try:
            return _copied(call())
        except Exception as error:
            raise exceptions.RayTaskError("call", repr(error), _copied(error)) from None

    def kill(self, actor):
        actor.instance.close()

    def cluster_resources(self):
        return {"CPU": 2}


def install(monkeypatch):
    monkeypatch.setattr("parmod.tuning.search.connected", lambda *_: contextlib.nullcontext(InlineRay()))
    monkeypatch.setattr("parmod.tuning.trial_actor.prepare_actor_process", lambda sees_gpus: None)


class WithInlineRay:
    """A job for `launch`, whose process then uses `InlineRay`."""

    def __init__(self, job):
        self.job = job

    def main(self, argv):
        install(pytest.MonkeyPatch())
        self.job.main(argv)
