"""The ``crewai-mcp`` command."""

import io
import sys


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a server may send what this terminal cannot encode
            stream.reconfigure(errors="backslashreplace")
    try:
        from .app import app

        app(prog_name="crewai-mcp")
    except KeyboardInterrupt:
        sys.exit(130)
