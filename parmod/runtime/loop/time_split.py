"""Where a start's time went, as seen from the driver, so that the parts add up to the time on the clock."""

from collections import Counter
from collections.abc import Sequence

from parmod.utils.stopwatch import Seconds

KINDS = ("envs", "acting", "update", "compiling", "waiting", "evaluation", "other")


def time_split(
    total: float, driver: Seconds, workers: Sequence[Seconds], learners: Sequence[Seconds], *, in_turn: bool
) -> Seconds:
    """The driver has waited for the workers during `collecting`, and for the learners during `learning`.

    Work that ran beside other work, as with a lag, counts only as far as it held the job up.
    """
    split = dict.fromkeys(KINDS, 0.0) | {"evaluation": driver["evaluation"]}
    for blocked, hosts in ((driver["collecting"], workers), (driver["learning"], learners)):
        busiest = max(hosts, key=lambda seconds: sum(seconds.values()), default={})
        work = sum(map(Counter, hosts), Counter()) if in_turn else busiest
        busy = sum(work.values())
        for kind, seconds in work.items():
            split[kind] += seconds * blocked / busy if busy > blocked else seconds
        split["waiting"] += max(blocked - busy, 0.0)
    split["other"] = max(total - sum(split.values()), 0.0)
    return {kind: round(seconds, 3) for kind, seconds in split.items()}


def described_time(seconds: Seconds) -> str:
    total = sum(seconds.values())
    return f"{total:,.1f} s: " + ", ".join(f"{kind} {part / (total or 1):.0%}" for kind, part in seconds.items())
