"""The verb worker."""

import dataclasses
import sys
from argparse import Namespace

from parmod.cli.job_arguments import known_job
from parmod.runtime.checkpoints import migrate
from parmod.runtime.config.resolved import resolve
from parmod.runtime.trained.trained_job import job_for
from parmod.stores import DataStore
from parmod.stores.deadlines import attempts
from parmod.stores.shared_storage import SharedStorage
from parmod.system import devices, libraries
from parmod.utils.errors import ParmodError, UsageError
from parmod.utils.settings import convert


def join(arguments: Namespace) -> None:
    store, seconds = DataStore(arguments.url), convert("--wait", arguments.wait, float)
    store.deploy()
    devices.hide_gpus()
    for _ in attempts(seconds):
        if stored := store.first_contact(SharedStorage(store).get_start_signal):
            break
        if store.first_contact(store.trainer_state) == "finished":
            print(f"The job in {store.url} has finished.", file=sys.stderr)
            return
    else:
        raise ParmodError(f"No async job started in {store.url} within {seconds:g} s. Give it longer with --wait.")
    if arguments.helper and not stored["job"]["helpers"]:
        raise UsageError("This job runs its side tasks itself. Start it with --set helpers=1 to hand them out.")
    job = job_for(stored, store.url, known_job(arguments, stored))
    resolved = resolve(job._with_job_settings(store=store.url), migrate.settings(stored))
    libraries.set_threads(libraries.default_threads())

    from parmod.runtime.workers.async_worker import AsyncWorker

    worker = AsyncWorker(dataclasses.replace(resolved, jobdir=None))
    print(f"Joined {store.url}.", file=sys.stderr, flush=True)
    try:
        state = worker.work(store.parameters, arguments.helper)
    finally:
        worker.close()
    if state not in ("finished", "stopped"):
        raise ParmodError(f"The trainer of {store.url} has {'failed' if state == 'failed' else 'gone silent'}.")
    print(f"The job has {state}.", file=sys.stderr)
