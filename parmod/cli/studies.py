"""The verb train with --seeds or --vary."""

import logging
import math
import re
import shlex
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from typing import Any

from parmod.cli.parser import assignments
from parmod.cli.progress import progress_display
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.loop.session import StartOptions
from parmod.system.signals import EXIT_STOPPED
from parmod.utils import limits
from parmod.utils.errors import UsageError
from parmod.utils.secrets import hidden
from parmod.utils.settings import Untyped, convert

logger = logging.getLogger(__name__)
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|.""", re.S)


def dimensions(arguments: Namespace, fixed: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The values of each setting that varies, the seed among them. `fixed` are the settings of the other flags."""
    varied: dict[str, list[Any]] = {}
    seeds = [f"seed={','.join(arguments.seeds)}"] if arguments.seeds else []
    for text in [*arguments.vary, *seeds]:
        [(key, values)] = assignments([text], "--vary", "lr=1e-3,3e-4").items()
        key = "seed" if key == "job.seed" else key if "." in key else key.replace("-", "_")
        if any(_is_same_setting(key, other) for other in [*varied, *fixed]):
            raise UsageError(
                f"{key} is given twice. Give all of its values in one {'--seeds' if key == 'seed' else '--vary'}."
            )
        if key.removeprefix("job.") in ("jobdir", "store", "policy_store"):
            raise UsageError(f"{key} cannot vary. Each run gets a subfolder of the one that you give.")
        varied[key] = _seeds(values) if key == "seed" else _split(key, values)
    if (count := math.prod(map(len, varied.values()))) > limits.RUNS:
        raise UsageError(f"A study may have {limits.RUNS:,} runs, not {count:,}.")
    if arguments.parallel is not None and not varied:
        raise UsageError("--parallel is for a study: add --seeds or --vary. For one job, see --workers.")
    return varied


def _is_same_setting(first: str, second: str) -> bool:
    first, second = first.replace("-", "_"), second.replace("-", "_")
    return any(first.removeprefix(prefix) == second.removeprefix(prefix) for prefix in ("agent.", "job."))


def _split(key: str, text: str) -> list[Any]:
    """Split at the commas that lie outside brackets and double quotes."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "[({") - (token in "])}")
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    if depth or not all(value.strip() for value in values):
        shown = hidden(str(text), key)
        raise UsageError(f"--vary {key} needs values between commas, as in 1,2 or [64,64],[256], not {shown!r}.")
    return [Untyped(value.strip()) for value in values]


def _seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for item in text.strip().strip("[]").split(","):
        if not (match := re.fullmatch(r"\s*(\d{1,18})\s*(?:(?:-|\.\.)\s*(\d{1,18})\s*)?", item)):
            raise UsageError(f"--seeds takes whole numbers and ranges, as in 0,1,2 or 0-4, not {str(text)!r}.")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if not 0 < len(span) <= limits.RUNS - len(seeds):
            raise UsageError(
                f"A range of --seeds must rise, and a study may have {limits.RUNS:,} runs: {item.strip()}."
            )
        seeds += span
    if len(seeds) == 1 and seeds[0] > 1:
        logger.warning("--seeds %d is that one seed. For %d seeds, write 0-%d.", seeds[0], seeds[0], seeds[0] - 1)
    return seeds


def resume_advice(options: StartOptions) -> str:
    """How to resume. With --overwrite again, the work would start afresh."""
    return f"Run it again{' without --overwrite' * options.overwrite} to resume."


def train_study(job: JobSpec, varied: dict[str, list[Any]], options: StartOptions, arguments: Namespace) -> int:
    from parmod.tuning.study import Study
    from parmod.tuning.study_pool import Pool

    parallel = convert("--parallel", arguments.parallel, int | None)
    if parallel is not None and not 1 <= parallel <= limits.WORKERS:
        raise UsageError(f"--parallel must be at least 1 and at most {limits.WORKERS:,}, not {parallel}.")
    study = Study(job, varied, options)
    runs = study.runs
    with study.recorded(), progress_display(quiet=arguments.quiet) as meter:

        def show(is_last: bool = False) -> None:
            ended = sum(run.status is not None for run in runs)
            steps = sum(min(run.env_steps, run.steps) for run in runs), sum(run.steps for run in runs)
            meter.update(*steps, lambda: [f"{ended}/{len(runs)} runs"], is_last=is_last)

        Pool(study, parallel).run(show)
        show(is_last=True)
    counts = Counter(run.status or "stopped" for run in runs)
    for run in runs:
        if run.status == "failed":
            print(f"error: {run.name} failed: {run.error}", file=sys.stderr)
    if not arguments.quiet:
        print(f"{', '.join(f'{count} {status}' for status, count in sorted(counts.items()))}, in {study.folder}")
        if counts["finished"] == len(runs):
            print(f"Next: parmod compare {shlex.quote(str(study.folder))}")
        elif study.kept_old_runs:
            print("No new run has trained, so the old ones stay.")
        else:
            print(resume_advice(options))
    # A scheduler requeues on 75, and the runs that have work left need that even if another has failed.
    return EXIT_STOPPED if counts["stopped"] else int(counts["failed"] > 0)
