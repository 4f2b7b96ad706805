"""IBM's granite-4.0-350m behind llama.cpp on loopback. The first use puts both in .cache/."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx
import tenacity
from uv import find_uv_bin

HERE = Path(__file__).parent
CACHE = HERE.parent.parent / ".cache"
SERVER = CACHE / "llama" / "bin" / "llama-server"
WEIGHTS = CACHE / "granite.gguf"


class Unavailable(Exception):
    """The model cannot be set up on this machine."""


def prepare() -> None:
    if not SERVER.exists():
        if not shutil.which("micromamba"):
            raise Unavailable("micromamba is not installed, and llama.cpp comes from conda-forge")
        _run("micromamba", "create", "-y", "-p", CACHE / "llama", "-c", "conda-forge", "llama.cpp=*=cpu*")
    if not WEIGHTS.exists():
        unfinished, needs = WEIGHTS.with_suffix(".part"), "gguf,safetensors,ml_dtypes,huggingface_hub"
        _run(find_uv_bin(), "run", "--no-project", "--with", needs, HERE / "to_gguf.py", unfinished)
        unfinished.replace(WEIGHTS)


@contextlib.contextmanager
def serving(threads: int = 1) -> Iterator[str]:
    """Gives the base URL."""
    prepare()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [SERVER, "-m", WEIGHTS, "--jinja", "--host", "127.0.0.1", "--port", port, "-c", 32768, "-t", threads]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen([*map(str, words), "-np", "1"], stdin=subprocess.DEVNULL, stdout=log, stderr=log) as server,
    ):
        try:
            for attempt in tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(httpx.HTTPError),
                wait=tenacity.wait_fixed(0.2),
                stop=tenacity.stop_after_delay(120),
                reraise=True,
            ):
                if server.poll() is not None:
                    log.seek(0)
                    raise Unavailable(f"llama-server exited:\n{log.read()[-2000:]}")
                with attempt:
                    httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).raise_for_status()
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _run(*words: object) -> None:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"{words[0]} failed:\n{done.stderr[-2000:]}")
