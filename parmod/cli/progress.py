"""Shows running work: a bar on a terminal or in a notebook, and plain lines anywhere else."""

import datetime
import html
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from parmod.runtime.config.job_config import HELD_OUT_RETURN

_BAR_SECONDS, _NOTEBOOK_SECONDS, _LINE_SECONDS = 0.2, 0.5, 10.0


class Meter:
    """Reports progress at intervals. Its rate is over recent samples, so compiling at the start soon drops out."""

    def __init__(self, interval: float, show: Callable[[int, int, str], None]) -> None:
        self._interval, self._show = interval, show
        self._samples: deque[tuple[float, int]] = deque(maxlen=30)

    def update(self, steps: int, total: int, describe: Callable[[], list[str]], *, is_last: bool = False) -> None:
        now = time.monotonic()
        if self._samples and now - self._samples[-1][0] < self._interval and not is_last:
            return
        self._samples.append((now, steps))
        then, steps_then = self._samples[0]
        parts = [f"{steps:,}/{total:,} steps", *describe()]
        if steps > steps_then:
            rate = (steps - steps_then) / (now - then)
            left = datetime.timedelta(seconds=round(max(total - steps, 0) / rate))
            parts += [f"{rate:,.0f} steps/s", f"{left} left"]
        self._show(steps, total, "  ".join(parts))

    def __call__(self, trainer: Any) -> None:
        """Report a job's progress after a round."""
        last = trainer.progress.episode_return
        steps = trainer.progress.env_steps, trainer.resolved.config.steps

        def describe() -> list[str]:
            if last is None:
                return []
            if trainer.resolved.config.best_by == HELD_OUT_RETURN:
                return [f"estimated return {last:.4g}"]
            return [f"return {last:.1f}" if trainer.resolved.has_env else f"held-out loss {-last:.4g}"]

        self.update(*steps, describe, is_last=trainer.is_finished)


def _notebook_bar() -> Callable[[int, int, str], None] | None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel"):
        return None
    from IPython.display import DisplayHandle

    handle, is_shown = DisplayHandle(), False

    def show(steps: int, total: int, text: str) -> None:
        nonlocal is_shown
        bar = f'<progress value="{steps}" max="{total}"></progress> <code>{html.escape(text)}</code>'
        (handle.update if is_shown else handle.display)({"text/plain": text, "text/html": bar}, raw=True)
        is_shown = True

    return show


@contextmanager
def progress_display(*, quiet: bool) -> Iterator[Meter]:
    if quiet:
        yield Meter(_LINE_SECONDS, lambda steps, total, text: None)
    elif in_notebook := _notebook_bar():
        yield Meter(_NOTEBOOK_SECONDS, in_notebook)
    elif not (sys.stderr and sys.stderr.isatty()):
        yield Meter(_LINE_SECONDS, lambda steps, total, text: print(text, file=sys.stderr, flush=True))
    else:
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        # A user's prints may only be drawn above the bar if they were not meant for a pipe.
        options: Any = {"auto_refresh": False, "redirect_stdout": sys.stdout.isatty()}
        with Progress(BarColumn(24), "{task.description}", console=Console(stderr=True), **options) as bar:
            task = bar.add_task("starting", total=None)

            def show(steps: int, total: int, text: str) -> None:
                bar.update(task, completed=steps, total=total, description=text, refresh=True)

            yield Meter(_BAR_SECONDS, show)
