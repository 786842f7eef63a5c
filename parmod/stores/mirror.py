"""A plain copy of a folder, kept by a site's own transfer tool."""

import shlex
import subprocess
from dataclasses import dataclass

from parmod.stores.deadlines import StoreError
from parmod.stores.parameters import redact
from parmod.utils.errors import UsageError


@dataclass(frozen=True)
class Mirror:
    """Keeps a copy of a job's folder with a transfer command of yours.

    `sync` copies what is in {source} into {target}, in either direction. `delete` removes the path {target}.

    A template is split into words before the paths go in, and no shell sees it, so a path stays one word.
    """

    target: str
    sync: str = "rsync -a -s {source}/ {target}/"
    delete: str | None = None
    timeout_seconds: float = 3600.0

    def __post_init__(self) -> None:
        if not self.target or self.target.startswith("-"):
            raise UsageError(f"The mirror {self.target!r} would be taken for a flag. Start it with ./ instead.")
        for template, needed in ((self.sync, ("{source}", "{target}")), (self.delete, ("{target}",))):
            try:
                if template is not None and not all(name in " ".join(shlex.split(template)) for name in needed):
                    raise ValueError(f"it must contain {' and '.join(needed)}")
            except ValueError as error:
                raise UsageError(f"Cannot use the command {template!r}: {error}.") from error

    def push(self, folder: str) -> None:
        self._run(self.sync, folder, self.target)

    def pull(self, folder: str) -> None:
        self._run(self.sync, self.target, folder)

    def remove(self, name: str) -> None:
        if self.delete:
            self._run(self.delete, "", f"{self.target.rstrip('/')}/{name}")

    def _run(self, template: str, source: str, target: str) -> None:
        words = [
            source.join(part.replace("{target}", target) for part in word.split("{source}"))
            for word in shlex.split(template)
        ]
        try:
            # Its own session, so that Ctrl-C lets the last checkpoint through.
            options = {"stdin": subprocess.DEVNULL, "timeout": self.timeout_seconds, "start_new_session": True}
            done = subprocess.run(words, capture_output=True, check=False, **options)  # type: ignore[call-overload]
        except (OSError, subprocess.TimeoutExpired) as error:
            raise StoreError(f"Cannot run {words[0]}: {getattr(error, 'strerror', 'it timed out')}") from None
        if done.returncode:
            message = done.stderr.decode(errors="replace").strip()[-500:].replace(self.target, redact(self.target))
            raise StoreError(f"{words[0]} failed with status {done.returncode} for {redact(self.target)}: {message}")
