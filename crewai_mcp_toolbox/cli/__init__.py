"""The ``crewai-mcp`` command."""

import io
import sys
import warnings


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A server may send what this terminal cannot encode.
            stream.reconfigure(errors="backslashreplace")
    warnings.formatwarning = _plain_warning
    try:
        from .app import app

        app(prog_name="crewai-mcp")
    except KeyboardInterrupt:
        sys.exit(130)


def _plain_warning(message: Warning | str, *_: object, **__: object) -> str:
    """The toolbox's warnings are for the person, who has no use for a line of its source."""
    from .output import printable

    return f"Warning: {printable(str(message))}\n"
