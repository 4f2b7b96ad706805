"""Drives servers/changing.py."""

import json

from crewai_mcp_toolbox import MCPClient
from crewai_mcp_toolbox.settings.lock_file import write_lock
from support import BARE_PYTHON, SERVERS, alive, journal, until


def tool(name, **more):
    return {"name": name, "description": f"Does {name}.", "inputSchema": {"type": "object"}, **more}


def answer(result):
    return json.loads(result.text)


def states(client):
    return [status.state.value for status in client.status()]


def write_lock_of(client, path):
    with client:
        gateway = client.__gateway__()
        write_lock(path, gateway.block(gateway.record_lock))
    return path


class Changing:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.entry = {"command": BARE_PYTHON, "args": ["-S", str(SERVERS / "changing.py"), str(folder)]}
        self.offer(tool("work"), tool("other"))

    def offer(self, *tools, instructions="Be kind."):
        (self.folder / "next.json").write_text(json.dumps({"tools": tools, "instructions": instructions}))
        (self.folder / "next.json").replace(self.folder / "offer.json")

    def set(self, flag):
        (self.folder / flag).touch()

    def clear(self, flag):
        (self.folder / flag).unlink()

    def client(self, **options):
        return MCPClient(**self.entry, name="s", **options)

    def hold(self, client, name="work", gate="gate"):
        """A call that has reached the server, and ends when the gate is set."""
        before = len(self.calls())
        future = client.submit(name, {"hold": gate})
        until(lambda: len(self.calls()) > before)
        return future

    def journal(self, event):
        return journal(self.folder, event)

    def calls(self):
        return [entry["args"] for entry in self.journal("call")]

    def launches(self):
        return [entry["pid"] for entry in self.journal("launch")]

    def running(self):
        return list(filter(alive, self.launches()))
