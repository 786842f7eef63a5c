"""The errors that parmod raises on purpose, and help in wording them."""

import contextlib
import difflib
import importlib
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType

from parmod.utils import secrets


class ParmodError(Exception):
    """A failure whose message says all that there is to say, so the command line shows no traceback."""

    def __str__(self) -> str:
        return secrets.scrubbed(super().__str__())


class UsageError(ParmodError, ValueError):
    """Bad input. The message names the cause and the fix; the command line exits with status 2."""


class StateError(UsageError):
    """State that cannot be saved, or saved state that does not fit its module."""


class EnvError(UsageError):
    """An env that does not keep to Gymnasium's API or to its own spaces."""


class NonFiniteError(ParmodError):
    """A NaN or an infinity where training needs a number."""


class HostLostError(ParmodError):
    """A worker or module died or hung. The job can roll back to its last checkpoint and go on."""


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """For a host that holds several modules, so that its messages name the one that failed."""
    try:
        yield
    except BaseException as error:
        vars(error)["_blamed"] = name
        raise


def blamed(error: BaseException, host: str) -> str:
    return vars(error).get("_blamed", host)


def timed_out(names: Sequence[str], seconds: float) -> HostLostError:
    return HostLostError(f"{' and '.join(names)} gave no answer within {seconds:g} s (see timeout_seconds)")


def unknown(what: str, name: object, choices: Iterable[str], *, shown: int = 40) -> str:
    """Word the error for a name that is not among `choices`, with the nearest one."""
    names = sorted(set(choices))
    by_lowercase = {choice.lower(): choice for choice in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=0.5)
    message = f"Unknown {what} {name!r}."
    if nearest:
        message += f" Did you mean {by_lowercase[nearest[0]]!r}?"
    if len(names) <= shown:
        message += f" Choices: {', '.join(names) or 'none'}."
    return message


def missing_extra(purpose: str, extra: str) -> UsageError:
    return UsageError(f'{purpose} needs the {extra!r} extra. In parmod\'s source folder, run: pip install ".[{extra}]"')


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(purpose, extra) from error
