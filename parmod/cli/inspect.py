"""The verb inspect."""

import dataclasses
import json
from argparse import Namespace
from typing import Any

from parmod.cli.job_arguments import folder_of, store_at
from parmod.runtime.checkpoints.backup_targets import summarise_store
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.loop.time_split import described_time
from parmod.system.files import json_text
from parmod.utils.errors import UsageError


def _folder_summary(folder: JobFolder, *, verify: bool) -> dict[str, Any]:
    summary = dataclasses.asdict(folder.summary())
    if verify:
        verified = map(folder.checkpoints.verify, folder.checkpoints.newest_first())
        problems = [problem for checkpoint in verified if not checkpoint.was_pruned for problem in checkpoint.problems]
        summary["problems"] = list(dict.fromkeys(problems))
    return summary


def inspect(arguments: Namespace) -> int:
    store = store_at(folder_of(arguments))
    if store and arguments.verify:
        raise UsageError("--verify checks a local folder. A store's files are checked as they are fetched.")
    if store:
        summary = dataclasses.asdict(summarise_store(store))
    else:
        summary = _folder_summary(JobFolder.to_read(folder_of(arguments)), verify=arguments.verify)
    if arguments.json:
        print(json_text(summary), file=arguments.stdout)
    else:
        shown: dict[str, Any] = {"job": JobSpec.identity_of(summary.pop("settings"))} | summary
        if seconds := shown.pop("seconds"):
            shown["time"] = described_time(seconds)
        for name, value in shown.items():
            if value is not None:
                print(f"{name:13}{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")
    return 1 if summary.get("problems") else 0
