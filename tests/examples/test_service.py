"""examples/service.py under real web servers, from its start to a SIGTERM with a request in flight."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from fronts import shared_notes
from support import EXAMPLES, alive, free_port, kill, listening, needs_signals, until

COMMANDS = {
    "uvicorn": (1, ["uvicorn", "--app-dir", EXAMPLES, "--port", "{port}"]),
    "gunicorn": (
        2,
        ["gunicorn", "--pythonpath", EXAMPLES, "-w", "2", "-k", "asgi", "--preload", "-b", "127.0.0.1:{port}"],
    ),
}


@needs_signals
@pytest.mark.timeout(240)
@pytest.mark.parametrize("web_server", ["uvicorn", "gunicorn"])
@pytest.mark.slow
def test_the_service(llm, tmp_path, web_server):
    (count, command), port = COMMANDS[web_server], free_port()
    argv = [sys.executable, "-m", *(str(word).replace("{port}", str(port)) for word in command), "service:app"]
    keys = json.dumps({"alice": "key-a", "bob": "key-b"})
    env = {**os.environ, **llm.env, "TENANT_KEYS": keys, "HOME": str(tmp_path)}
    workers, thinking, may_go_on = set(), threading.Event(), threading.Event()

    def ask(key, *steps):
        llm.steps = list(steps)
        headers = {"authorization": f"Bearer {key}"}
        return httpx.post(f"http://127.0.0.1:{port}/ask", json={"question": "Go."}, headers=headers, timeout=100)

    def readiness():
        assert service.poll() is None
        return httpx.get(f"http://127.0.0.1:{port}/ready", timeout=100) if listening(port) else httpx.Response(599)

    def all_are_ready():
        if (response := readiness()).is_success:
            workers.add(response.json()["worker"])
        return len(workers) == count

    def calculators():
        return [each for each in psutil.Process(service.pid).children(True) if "calculator_server" in words_of(each)]

    def slow_model(request):
        thinking.set()
        may_go_on.wait(100)
        return [("multiply", {"a": 25, "b": 16})]

    with (
        (tmp_path / "out").open("a") as out,
        shared_notes(tmp_path) as shared,
        subprocess.Popen(argv, env={**env, **shared}, cwd=tmp_path, stdout=out) as service,
        ThreadPoolExecutor(1) as thread,
    ):
        try:
            until(all_are_ready, 100)
            assert ask("wrong").status_code == 401
            assert "Kept" in ask("key-a", [("alice_remember", {"note": "otters"})]).json()["answer"]
            assert "none" in ask("key-b", [("bob_recall", {})]).json()["answer"]
            assert "otters" in ask("key-a", [("alice_recall", {})]).json()["answer"]
            assert "otters" not in ask("key-b", [("alice_recall", {})]).text
            assert not [each for each in psutil.Process(service.pid).children(True) if "notes_" in words_of(each)]

            assert {each.ppid() for each in calculators()} == workers
            for each in calculators():
                kill(each.pid)
            until(lambda: readiness().status_code == 503)
            until(lambda: readiness().is_success, 60)

            in_flight = thread.submit(ask, "key-b", slow_model)
            assert thinking.wait(60)
            processes = psutil.Process(service.pid).children(True)
            service.terminate()
            until(lambda: not listening(port))
            may_go_on.set()
            assert "400" in in_flight.result().json()["answer"]
            service.wait(60)
            assert not [each for each in processes if alive(each.pid)]
        finally:
            may_go_on.set()
            service.terminate()
    lines = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines() if '"tool call"' in line]
    trail = [("alice", "alice_remember"), ("bob", "bob_recall"), ("alice", "alice_recall"), ("bob", "multiply")]
    assert [(line["tenant"], line["tool"]) for line in lines] == trail and "otters" not in str(lines)


def words_of(process):
    return " ".join(process.as_dict(["cmdline"])["cmdline"] or ())
