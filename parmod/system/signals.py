"""Signals: the request to stop after the current round, and a time limit for code in this process."""

import _signal  # `signal` turns each handler into an enum or fails to, which is slow for an alarm in every round
import contextlib
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from parmod.utils.errors import UsageError, timed_out

EXIT_STOPPED = 75
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_FROM_SCHEDULERS = (signal.SIGTERM, signal.SIGUSR1)
_UNWIND_S = 2.0
_SIGNAL_SPREAD_S = 0.1
_sigterm_for_children: list[Any] = []  # what SIGTERM did before parmod took it, innermost last
_forking = threading.local()


def _hold_signals() -> None:
    if _sigterm_for_children:  # or a child that is ended at once would still have parmod's handler
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _release_signals() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _restore_sigterm_in_child() -> None:
    """An env may fork a simulator, and end it later. Ctrl-C reaches the whole group, and is still left to the job."""
    if _sigterm_for_children:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, _sigterm_for_children[0] or signal.SIG_DFL)
        _sigterm_for_children.clear()
    _release_signals()


os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_restore_sigterm_in_child)


def let_children_be_terminated() -> None:
    """Give forked children the default SIGTERM, in a process that ignores it."""
    _sigterm_for_children.append(signal.SIG_DFL)


def leave_stops_to_the_driver() -> None:
    """Ignore the stop signals, which a scheduler sends to every process.

    Handlers, unlike SIG_IGN, are not inherited by the programs that an env starts.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_signal: None)


def shield_descendants() -> None:
    """Block a scheduler's signals here and in all descendants, even those that set handlers, as Ray's do."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _FROM_SCHEDULERS)


def take_signals_from_ray() -> None:
    """Replace an actor's handlers: Ray's raises SystemExit in the user's code, and envs must end their simulators."""
    if threading.current_thread() is threading.main_thread():
        leave_stops_to_the_driver()
        let_children_be_terminated()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _FROM_SCHEDULERS)


class Stopper:
    """While entered, turns a stop signal or the time limit into a `reason` to stop after the current round.

    A second Ctrl-C, or a round that outlasts the grace period, raises KeyboardInterrupt in the main thread. Python runs
    handlers only between bytecodes, so a thread listens as well. If the job owns the process, that thread ends it when
    the main thread is stuck in native code. That is as safe as any kill.
    """

    def __init__(self, max_minutes: float | None, *, owns_process: bool) -> None:
        if max_minutes is not None and not max_minutes > 0:
            raise UsageError(f"max_minutes must be above 0, not {max_minutes}.")
        self.grace_seconds = 60.0
        self._deadline = float("inf") if max_minutes is None else time.monotonic() + 60 * max_minutes
        self._owns_process = owns_process
        self._signal: str | None = None
        self._interrupts = 0
        self._gave_up, self._exit_status = False, EXIT_STOPPED
        self._old_handlers: dict[int, Any] = {}

    @property
    def reason(self) -> str | None:
        return self._signal or ("the time limit" if time.monotonic() >= self._deadline else None)

    def was_signalled(self) -> bool:
        """Whether a stop signal came. It waits a moment, since a scheduler may reach other processes first."""
        time.sleep(0 if self._signal or not self._old_handlers else _SIGNAL_SPREAD_S)
        return self._signal is not None

    def give_up(self, exit_status: int) -> None:
        """Act as if the grace period were over. Any thread may call it."""
        self._exit_status, self._deadline = exit_status, -math.inf

    def __enter__(self) -> "Stopper":
        if threading.current_thread() is threading.main_thread():
            self._listener, self._waker = socket.socketpair()
            self._waker.setblocking(False)
            self._old_wakeup = signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
            self._old_handlers = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
            _sigterm_for_children.append(self._old_handlers[signal.SIGTERM])
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()
        return self

    def __exit__(self, *_error: object) -> None:
        if self._old_handlers:
            signal.set_wakeup_fd(self._old_wakeup)
            del _sigterm_for_children[-1:]
            self._waker.shutdown(socket.SHUT_WR)  # a forked child may hold a copy
            self._waker.close()
            self._watcher.join()
            self._listener.close()
            for number, handler in self._old_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _frame: object) -> None:
        if not self._gave_up:  # or the watcher has sent it
            self._signal = signal.Signals(number).name
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1 or self._gave_up:
            raise KeyboardInterrupt

    def _watch(self) -> None:
        interrupts, asked_at = 0, math.inf
        while interrupts < 2 and time.monotonic() - min(asked_at, self._deadline) < self.grace_seconds:
            numbers = self._listen(0.2)
            if numbers is None:
                return
            interrupts += numbers.count(signal.SIGINT)
            if any(number in STOP_SIGNALS for number in numbers):
                asked_at = min(asked_at, time.monotonic())
        if interrupts < 2:
            self._gave_up = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        leave_at = time.monotonic() + _UNWIND_S
        while self._owns_process and self._listen(0.1) is not None:
            if time.monotonic() > leave_at:
                os._exit(self._exit_status)

    def _listen(self, seconds: float) -> bytes | None:
        """The signals that arrived, or None once the job is over."""
        self._listener.settimeout(seconds)
        try:
            return self._listener.recv(64) or None
        except TimeoutError:
            return b""


class _TimeIsUp(BaseException):
    """Not an Exception, so that an env's `except Exception` lets it through."""


@contextlib.contextmanager
def alarm(name: str, seconds: float | None) -> Iterator[Callable[[], Any]]:
    """A time limit for code in this process. It needs the main thread, and yields to anyone else's use of SIGALRM.

    It yields a function that restarts the timer.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not (seconds and is_main and _signal.getsignal(_signal.SIGALRM) == _signal.SIG_DFL):
        yield lambda: None
        return

    has_rung = False

    def ring(*_arguments: object) -> None:
        nonlocal has_rung
        has_rung = True
        raise _TimeIsUp

    def restart_timer() -> None:
        if has_rung:
            raise _TimeIsUp
        signal.setitimer(signal.ITIMER_REAL, seconds, seconds)  # again and again, for a bare `except`

    _signal.signal(_signal.SIGALRM, ring)
    try:
        try:
            restart_timer()
            yield restart_timer
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _TimeIsUp:
        pass
    finally:
        _signal.signal(_signal.SIGALRM, _signal.SIG_DFL)
    if has_rung:
        raise timed_out([name], seconds)
