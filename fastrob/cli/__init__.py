"""The `fastrob` command. Torch is imported only once a command runs, so that --help is quick."""

import os
import sys
from collections.abc import Sequence

from fastrob.cli.app import app

__all__ = ["main"]

# What bad input raises. Any other error is shown with its type.
_EXPECTED = (ValueError, TypeError, OSError, ImportError)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 for an error, 2 for a wrong command line, or 130 after Ctrl-C."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # Users' words may not fit the terminal's encoding.
            stream.reconfigure(errors="backslashreplace")
    try:
        return app(arguments or ["--help"], prog_name="fastrob", standalone_mode=False) or 0
    except Exception as error:
        if os.environ.get("FASTROB_TRACEBACK"):
            raise
        print("error:", *_described(error).split(), *getattr(error, "__notes__", ()), file=sys.stderr)
        return getattr(error, "exit_code", 1)


def _described(error: Exception) -> str:
    if hasattr(error, "format_message"):  # Typer's usage errors, whose class it does not export.
        command = getattr(getattr(error, "ctx", None), "command_path", "fastrob")
        return f"{error.format_message()} (see '{command} --help')"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, _EXPECTED):
        return str(error)
    return f"{type(error).__name__}: {error} (set FASTROB_TRACEBACK=1 to see where)"
