"""Job: what a script builds, and runs. It imports the loop late, so that a script's --help stays quick."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from parmod.runtime.config.spec import JobSpec
from parmod.utils.settings import convert

if TYPE_CHECKING:
    from parmod.runtime.checkpoints.folder import Summary


class Job(JobSpec):
    """An env, the modules that learn from it by scope, and settings.

    `settings` are the job's (`parmod list job`) or a module's: `lr` is the acting module's, `"model.lr"` another's.
    A name that both have needs its owner, as in `"job.seed"` and `"agent.seed"`.
    Each callback gets every line of metrics, and may return True to finish the job early. Nothing else ends it.
    """

    def run(
        self,
        jobdir: str | os.PathLike | None = None,
        *,
        max_minutes: float | None = None,
        allow_changes: bool = False,
        init_from: str | None = None,
        skip_lost_segments: bool = False,
        overwrite: bool = False,
        quiet: bool = False,
        **settings: Any,
    ) -> "Summary":
        """Train, or go on from the folder's last checkpoint. `overwrite` starts afresh, and `quiet` hides the progress.

        The result holds what `parmod inspect` shows, such as `env_steps`, `exact`, `digest` and `best`. Its `status`
        is "finished" or "stopped", and its `metrics` are a pandas table. It can stand for the job's folder.
        """
        from parmod.cli.progress import progress_display
        from parmod.runtime.loop.interruptions import run_job
        from parmod.runtime.loop.session import StartOptions
        from parmod.runtime.trained.evaluation import remember

        job = self.with_settings(jobdir=jobdir or self.jobdir, **settings)
        options = StartOptions(
            max_minutes, allow_changes, init_from, skip_lost_segments, overwrite=convert("overwrite", overwrite, bool)
        )
        with progress_display(quiet=quiet) as observe:
            summary = run_job(job, options, observe)
        remember(job)
        return summary

    def main(self, argv: Sequence[str] | None = None) -> NoReturn:
        """Run the command line for this job, and exit. With no verb it trains."""
        from parmod.cli.main import main

        main(argv, job=self)
