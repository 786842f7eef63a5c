"""Runs a search's trials on Ray actors, which are reused, or every trial would import TensorFlow anew."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from parmod.runtime.config.job_config import JobConfig
from parmod.stores import StoreError
from parmod.stores.deadlines import POLL_SECONDS
from parmod.system.signals import EXIT_STOPPED, Stopper
from parmod.tuning.schedulers import Scheduler
from parmod.tuning.search_state import SearchState
from parmod.tuning.space import Space, values_at
from parmod.tuning.trial_actor import TrialActor, TrialSetup
from parmod.tuning.trials import Trial
from parmod.utils.errors import ParmodError

logger = logging.getLogger(__name__)
_CLOSE_SECONDS = 3.0


@dataclass
class _Slot:
    actor: Any
    pending: Any  # the call that it is busy with, if any
    trial: Trial | None = None
    loaded: str = ""  # the trial that it ran last, which it can continue without loading
    is_saving: bool = False  # for a stop


@dataclass
class TrialPool:
    ray: Any
    state: SearchState
    space: Space
    scheduler: Scheduler
    setup: TrialSetup
    config: JobConfig
    resources: dict[str, float]
    capacity: Callable[[], int]  # how many actors there may be
    stopper: Stopper

    def __post_init__(self) -> None:
        self._slots, self._waiting, self._losses = list[_Slot](), deque[Trial](), Counter[str]()
        self._save_by: float | None = None

    def run(self, watch: Callable[[], None]) -> None:
        """Run until no trial has work left, or the search is stopped. `watch` is called often."""
        while not self.stopper.reason and (cohort := self.scheduler.next_cohort()):
            loaded = {slot.loaded for slot in self._slots}
            self._waiting = deque(sorted(cohort, key=lambda trial: trial.name not in loaded))
            while any(slot.trial for slot in self._slots) or (self._waiting and not self.stopper.reason):
                if self.stopper.reason:
                    self._give_up_if_late()
                else:
                    self._assign()
                busy = {slot.pending: slot for slot in self._slots if slot.pending}
                for call in self.ray.wait(list(busy), timeout=POLL_SECONDS)[0]:
                    self._handle_reply(busy[call])
                watch()

    def close(self) -> None:
        """End the actors. An idle one gets to close its envs."""
        if closing := [slot.actor.close.remote() for slot in self._slots if not slot.pending]:
            self.ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        for slot in self._slots:
            self.ray.kill(slot.actor)

    def _assign(self) -> None:
        idle = [slot for slot in self._slots if not slot.pending]
        while idle and self._waiting:
            trial = self._waiting.popleft()
            slot = next((slot for slot in idle if slot.loaded == trial.name), idle[0])
            idle.remove(slot)
            self._send(slot, trial)
        starting = sum(slot.trial is None for slot in self._slots)
        if starting < len(self._waiting) and len(self._slots) < self.capacity():
            kind = self.ray.remote(TrialActor).options(num_cpus=self.resources["cpu"], num_gpus=self.resources["gpu"])
            actor = kind.remote(self.setup, sees_gpus=bool(self.resources["gpu"]))
            self._slots.append(_Slot(actor, actor.close.remote()))  # which returns once Ray has found it a place

    def _send(self, slot: _Slot, trial: Trial) -> None:
        slot.trial, slot.loaded, slot.is_saving = trial, trial.name, bool(self.stopper.reason)
        values, rung = values_at(self.space, trial.point), self.scheduler.next_rung(trial.env_steps)
        slot.pending = slot.actor.take_turn.remote(trial, values, rung, is_last=slot.is_saving)

    def _handle_reply(self, slot: _Slot) -> None:
        call, trial, errors = slot.pending, slot.trial, self.ray.exceptions
        slot.pending, slot.trial = None, None
        try:
            reply = self.ray.get(call)
        except errors.RayTaskError as error:
            raise (error.cause if isinstance(error.cause, StoreError) else ParmodError(str(error))) from None
        except errors.RayError as error:
            return self._handle_loss(slot, trial, error)
        if trial is None:
            return
        continues, rung = reply.status == "unfinished", self.scheduler.next_rung(trial.env_steps)
        if reply != trial:
            vars(trial).update(vars(reply))
            if continues and trial.env_steps >= rung:
                continues = self.scheduler.on_rung(trial)
            # A signal may have ended an env's simulator too. Such a trial resumes at the next start.
            if trial.status == "failed" and self.stopper.was_signalled():
                trial.status, trial.error = "unfinished", ""
            self.state.save(trial)
        if continues and not slot.is_saving:
            self._send(slot, trial)

    def _handle_loss(self, slot: _Slot, trial: Trial | None, error: Exception) -> None:
        self._slots.remove(slot)
        self.ray.kill(slot.actor)
        if self.stopper.was_signalled():
            return
        self._losses[name := trial.name if trial else ""] += 1
        has_tries_left = self._losses[name] <= self.config.max_restarts
        if trial is None:
            if not has_tries_left:
                raise ParmodError(f"Ray could not start a process for the trials: {error}")
        elif has_tries_left:
            logger.warning("The trial %s was lost, so it goes back to its last checkpoint.", name)
            self._waiting.appendleft(trial)
        else:
            trial.status = "failed"
            trial.error = f"Its process was lost, and max_restarts={self.config.max_restarts} is used up."
            self.state.save(trial)

    def _give_up_if_late(self) -> None:
        """A round may be too long, or the signal has ended a cluster's Ray, whose calls then never return."""
        self._save_by = self._save_by or time.monotonic() + self.config.grace_seconds / 2
        if time.monotonic() > self._save_by:
            self.stopper.give_up(EXIT_STOPPED)
