"""Carries Gymnasium's registered ids to other processes, where an env's factory may ask for any of them."""

import contextlib
import sys

from parmod.runtime.placements import pickling


def pickled() -> dict[str, bytes]:
    """Each id's spec, pickled apart, so that an unpicklable one which the job does not use cannot stop it."""
    if "gymnasium" not in sys.modules:
        return {}
    from parmod.envs.factory import is_atari

    ids = {}
    for name, spec in sys.modules["gymnasium"].registry.items():
        if not is_atari(spec):  # ale_py registers those when it is imported
            with contextlib.suppress(Exception):
                ids[name] = pickling.dumps(spec)
    return ids


def adopt(ids: dict[str, bytes]) -> None:
    if ids:
        import gymnasium

        for name in ids.keys() - gymnasium.registry.keys():
            with contextlib.suppress(Exception):
                gymnasium.registry[name] = pickling.loads(ids[name])
