"""The entry point: runs a verb, and turns its outcome into an exit status."""

import contextlib
import importlib
import logging
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from parmod.cli.parser import parse
from parmod.runtime.config.spec import JobSpec
from parmod.utils import caller
from parmod.utils.errors import ParmodError, UsageError
from parmod.utils.importing import import_named, named
from parmod.utils.signals import EXIT_STOPPED


class _Console(logging.Handler):
    """Looks up sys.stderr for each line, because the progress bar replaces it while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR:  # `run` reports errors itself
            prefix = "warning: " if record.levelno == logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr)


def _import_user_module(name: str) -> ModuleType:
    """`name` is a dotted name, looked up in the current folder too, the path of a .py file, or an env's factory."""
    if (parts := name.rpartition(":"))[1] and parts[2].isidentifier():
        named.add(name)
        return _import_user_module(parts[0])
    folder = Path.cwd()
    if name.endswith(".py"):
        folder, name = Path(name).absolute().parent, Path(name).stem
    try:
        return import_named(name, folder)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"--import found no module {name!r} in {folder} or on Python's path.") from error


def run(argv: Sequence[str] | None = None, job: JobSpec | None = None) -> int:
    log, console = logging.getLogger("parmod"), _Console()
    old_level = log.level
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv, is_script=job is not None)
        console.setLevel(logging.WARNING if getattr(arguments, "quiet", False) else logging.INFO)
        log.addHandler(console)
        log.setLevel(min(logging.INFO, log.getEffectiveLevel()))
        arguments.stdout = sys.stdout
        # With --json nothing else may reach standard output, whatever the user's code prints.
        others = sys.stderr if getattr(arguments, "json", False) else sys.stdout
        with contextlib.redirect_stdout(others), caller.command_line():
            imported = [_import_user_module(name) for name in arguments.imports]
            found = [value for module in imported for value in vars(module).values() if isinstance(value, JobSpec)]
            arguments.job, arguments.imported_jobs, arguments.imported = job, found, imported
            home, function = arguments.handler.split(":")
            return getattr(importlib.import_module(f"parmod.cli.{home}"), function)(arguments) or 0
    except ParmodError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("Left at once. The last checkpoint is whole.", file=sys.stderr)
        return EXIT_STOPPED
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        log.removeHandler(console)
        log.setLevel(old_level)


def main(argv: Sequence[str] | None = None, job: JobSpec | None = None) -> NoReturn:
    sys.exit(run(argv, job))
