"""What Tune does not do for a running search: save its trials at a stop, retry only lost ones, and time its store."""

import atexit
import contextlib
import faulthandler
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from parmod.runtime.config.job_config import JobConfig
from parmod.runtime.placements.ray_cluster import import_ray
from parmod.stores import StoreError
from parmod.stores.waiting import POLL_SECONDS, Patience, within
from parmod.tuning import stop_request
from parmod.tuning.storage import SearchStorage, with_retries
from parmod.utils.errors import ParmodError
from parmod.utils.signals import EXIT_STOPPED, STOP_SIGNALS, Stopper

logger = logging.getLogger(__name__)


def _limit_pythons_exit() -> None:
    """There PyArrow waits for every request that is on its way, and lets no thread run. This exits with status 1."""
    faulthandler.dump_traceback_later(1, exit=True, file=os.open(os.devnull, os.O_WRONLY))


class Supervisor:
    """Entered while Ray is connected."""

    def __init__(self, stopper: Stopper, storage: SearchStorage, config: JobConfig) -> None:
        self._stopper, self.storage, self._config = stopper, storage, config
        self.has_cut = False  # Tune counts an interrupted trial as ended
        self._handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        self._end_tunes_loop: Any = None
        self._asked_at: float | None = None
        self._outage: str | None = None
        self._is_remote = storage.filesystem.type_name != "local"
        self._is_over = threading.Event()

    def __enter__(self) -> None:
        os.environ.setdefault("TUNE_FORCE_TRIAL_CLEANUP_S", "1")  # or it waits ten minutes for a busy trial
        threading.Thread(target=self._watch_ray, daemon=True).start()
        if self._is_remote:
            threading.Thread(target=self._watch_store, daemon=True).start()

    def __exit__(self, *_error: object) -> None:
        self._is_over.set()
        self._take_signals_back()
        if self._outage:
            self.storage.remove_stub()
            if self._is_remote:
                atexit.register(_limit_pythons_exit)
            raise ParmodError(
                "The search cannot go on without its store. The same command resumes it from there."
            ) from None

    def fit(self, tuner: Any) -> Any:
        supervisor = self

        class Watcher(import_ray("ray.tune").Callback):  # type: ignore[misc]
            def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
                supervisor._after_step(trials)

        if tuner._local_tuner:  # added only now, since the tuner has been pickled into the store with its callbacks
            run = tuner._local_tuner._run_config
            run.callbacks = [*(run.callbacks or ()), Watcher()]
        with self._retrying_lost_trials():
            return tuner.fit()

    def _take_signals_back(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)

    def _after_step(self, trials: list[Any]) -> None:
        if self._end_tunes_loop is None:  # Tune's handler would end it at once, and drop what the trials have not saved
            self._end_tunes_loop = signal.getsignal(signal.SIGUSR1)
            self._take_signals_back()
        self._notice_a_move()
        self.has_cut = not all(trial.is_finished() for trial in trials)  # if this step is the last
        if not self._stopper.reason or self._outage:
            return
        if self._asked_at is None:
            self._asked_at = time.monotonic()
            stop_request.make()
        running = [trial.trial_id for trial in trials if trial.status == trial.RUNNING]
        is_late = time.monotonic() - self._asked_at > self._config.grace_seconds / 2
        if is_late or all(map(stop_request.is_heeded_by, running)):
            stop_request.withdraw(trial.trial_id for trial in trials)
            self._end_tunes_loop(signal.SIGUSR1, None)

    @contextlib.contextmanager
    def _retrying_lost_trials(self) -> Iterator[None]:
        """Tune's own setting would repeat a trial whose code raises, and an older search has it fixed at 0."""
        trial_class, errors = import_ray("ray.tune.experiment").Trial, import_ray().exceptions
        count_failure = trial_class.handle_error

        def handle_error(trial: Any, error: Exception | None = None) -> None:
            count_failure(trial, error)
            is_lost = not (isinstance(error, errors.RayTaskError) or getattr(error, "actor_init_failed", False))
            trial.max_failures = self._config.max_restarts if is_lost else 0
            self._notice_a_move()
            if isinstance(cause := getattr(error, "cause", None), StoreError):
                self._give_up(str(cause))
            if self._outage or self._stopper.reason:  # it is to go on at the next start
                trial.max_failures = -1
            elif is_lost and trial.should_recover():
                logger.warning("The trial %s was lost, so it goes back to its last checkpoint.", trial.trial_id)

        trial_class.handle_error = handle_error
        try:
            yield
        finally:
            trial_class.handle_error = count_failure

    def _watch_ray(self) -> None:
        """A signal may have ended a cluster's Ray too. Tune would wait a minute for it, and then die."""
        while not self._is_over.wait(POLL_SECONDS):
            if self._stopper.reason:
                try:
                    within(self._config.grace_seconds / 4, stop_request.is_made, "Ray")
                except Exception:  # Ray's errors have no one base
                    logger.warning("Ray has ended too, so the trials stop at their last checkpoints.")
                    return self._stopper.give_up(EXIT_STOPPED)

    def _watch_store(self) -> None:
        """Tune would wait for half an hour, in calls that nothing interrupts."""
        storage, patience = self.storage, Patience(self.storage.seconds)
        try:
            while not self._is_over.wait(min(storage.seconds / 20, 10)):
                with patience.renewed_if_quick():
                    with_retries(storage.has_definition, patience, storage.root)
        except StoreError as error:
            self._give_up(str(error))

    def _notice_a_move(self) -> None:
        if self.storage.has_moved():
            self._give_up(f"{self.storage.root} was moved or deleted while its search was running")

    def _give_up(self, cause: str) -> None:
        if not (self._outage or self._is_over.is_set()):
            self._outage = cause
            logger.warning("%s. What the trials have learned since they last saved there is lost.", cause.rstrip("."))
            self._stopper.give_up(exit_status=1)
