"""The verb collect."""

import shlex
from argparse import Namespace

from parmod.cli.job_arguments import open_trained
from parmod.cli.parser import assignments
from parmod.runtime.trained.collection import write_dataset


def collect(arguments: Namespace) -> None:
    settings = assignments(arguments.set) | ({} if arguments.seed is None else {"job.seed": arguments.seed})
    choices = arguments.out, arguments.episodes, arguments.noise, arguments.env, settings
    summary = write_dataset(open_trained(arguments), *choices, replay=arguments.replay)
    print("Wrote {episodes:,} episodes, {steps:,} steps, mean return {mean_return:.1f}, to {path}".format(**summary))
    if columns := summary.get("columns"):
        print("Read it with", *(f"--set {shlex.quote(f'columns.{role}={name}')}" for role, name in columns.items()))
