"""What parmod needs of the operating system."""

import os
import sys

from parmod.utils.errors import UsageError


def require_posix() -> None:
    try:
        import fcntl  # noqa: F401
    except ImportError:
        raise UsageError("parmod needs Linux, for its locks, signals and fork. On Windows, run it in WSL 2.") from None


def restart_if_ascii() -> None:
    """In an ASCII locale Python cannot name a file `é`, and garbles such arguments. Its UTF-8 mode is set at start."""
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
