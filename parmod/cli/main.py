"""The entry point: runs a verb, and turns its outcome into an exit status."""

import atexit
import contextlib
import importlib
import logging
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from parmod.system import fast_import, posix, streams
from parmod.system.fast_exit import skip_needless_collections
from parmod.system.imports import import_named, named, set_environment_defaults
from parmod.utils import caller
from parmod.utils.errors import ParmodError, UsageError
from parmod.utils.secrets import scrubbed

if TYPE_CHECKING:  # the runtime is imported late, so that a system which cannot import it gets one line
    from parmod.runtime.config.spec import JobSpec


class _Console(logging.Handler):
    """Prints the log. It looks up sys.stderr for each line, which the progress bar replaces."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR:  # `run` reports errors itself
            prefix = "warning: " if record.levelno == logging.WARNING else ""
            print(prefix + scrubbed(record.getMessage()), file=sys.stderr)


def _import_user_module(name: str) -> ModuleType:
    """Import a dotted name, which may be in the current folder, a .py file, or the module of MODULE:FACTORY."""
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


def _run_verb(arguments: Namespace, job: "JobSpec | None") -> int:
    from parmod.runtime.config.spec import JobSpec

    arguments.stdout = sys.stdout
    # With --json nothing else may reach standard output, whatever the user's code prints.
    others = sys.stderr if getattr(arguments, "json", False) else sys.stdout
    with contextlib.redirect_stdout(others), caller.command_line():
        imported = [_import_user_module(name) for name in arguments.imports]
        found = [value for module in imported for value in vars(module).values() if isinstance(value, JobSpec)]
        arguments.job, arguments.imported_jobs, arguments.imported = job, found, imported
        file, function = arguments.handler.split(":")
        return getattr(importlib.import_module(f"parmod.cli.{file}"), function)(arguments) or 0


def run(argv: Sequence[str] | None = None, job: "JobSpec | None" = None) -> int:
    log, console = logging.getLogger("parmod"), _Console()
    old_level = log.level
    try:
        posix.require_posix()
        from parmod.cli.parser import parse

        arguments = parse(sys.argv[1:] if argv is None else argv, is_script=job is not None)
        console.setLevel(logging.WARNING if getattr(arguments, "quiet", False) else logging.INFO)
        log.addHandler(console)
        log.setLevel(min(logging.INFO, log.getEffectiveLevel()))
        return _run_verb(arguments, job)
    except ParmodError as error:
        print(f"error: {scrubbed(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        from parmod.system.signals import EXIT_STOPPED

        print("Stopped without saving. The last checkpoint is intact.", file=sys.stderr)
        return EXIT_STOPPED
    except Exception as error:
        if isinstance(error, UnicodeError) and sys.getfilesystemencoding() == "ascii":  # a script cannot be restarted
            print(f"error: This locale has only ASCII, so {error}. Set PYTHONUTF8=1.", file=sys.stderr)
        else:
            print(scrubbed(traceback.format_exc()), end="", file=sys.stderr)
        return 1
    finally:
        log.removeHandler(console)
        log.setLevel(old_level)


def main(argv: Sequence[str] | None = None, job: "JobSpec | None" = None) -> NoReturn:
    """Run a verb and exit. Unlike `run`, this owns the process, and so may change the interpreter."""
    if argv is None and job is None:  # the parmod command, before which none of the user's code has run
        posix.restart_if_ascii()
    streams.make_forgiving()
    set_environment_defaults()  # now, since a file of --import may be the first to import TensorFlow
    fast_import.allow_lazy_modules()
    atexit.register(skip_needless_collections)  # early, so that it runs after the handlers that come later
    sys.exit(run(argv, job))
