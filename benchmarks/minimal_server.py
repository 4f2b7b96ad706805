"""The least that is an MCP server, so that a benchmark measures the client.

Usage: minimal_server.py [--tools N] [--boot SECONDS] [--journal FILE]
"""

import json
import os
import sys
import time

OPTIONS = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
JOURNAL = os.open(OPTIONS["--journal"], os.O_WRONLY | os.O_APPEND | os.O_CREAT) if "--journal" in OPTIONS else None


def shape(**properties: object) -> dict[str, object]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def large(index: int) -> dict[str, object]:
    """About 4 kB: 20 properties, five of them lists of objects."""
    text = {"type": "string", "description": "What this is for, in a sentence of ordinary length."}
    row = shape(
        name=text, kind={"enum": ["a", "b", "c"], "type": "string"}, size={"type": "integer", "minimum": 0}, note=text
    )
    fields = {f"field_{index}_{n}": {"type": "array", "items": row} if n % 4 == 0 else text for n in range(20)}
    return {"name": f"tool_{index}", "description": "A large tool.", "inputSchema": shape(**fields)}


PAIR = shape(a={"type": "integer"}, b={"type": "integer"})
TOOLS = [large(index) for index in range(int(OPTIONS.get("--tools", 0)))] or [
    {"name": "add", "description": "Add.", "inputSchema": PAIR},
    {"name": "typed", "description": "Add.", "inputSchema": PAIR, "outputSchema": shape(result={"type": "integer"})},
    {"name": "big", "description": "Text.", "inputSchema": shape(size={"type": "integer"})},
    {"name": "block", "description": "Block.", "inputSchema": shape(seconds={"type": "number"})},
]


def call(name: str, arguments: dict) -> dict[str, object]:
    if JOURNAL is not None:
        os.write(JOURNAL, b"%d\n" % arguments["a"])
    if "seconds" in arguments:
        time.sleep(arguments["seconds"])
    total = arguments.get("a", 0) + arguments.get("b", 0)
    result = {"content": [{"type": "text", "text": "x" * arguments["size"] if name == "big" else str(total)}]}
    return {**result, "structuredContent": {"result": total}} if name == "typed" else result


time.sleep(float(OPTIONS.get("--boot", 0)))
for line in sys.stdin.buffer:
    request = json.loads(line)
    if "id" not in request:
        continue
    method, params = request["method"], request.get("params") or {}
    reply: dict[str, object] = {"result": {}}
    if method == "tools/call":
        reply["result"] = call(params["name"], params["arguments"])
    elif method == "tools/list":
        reply["result"] = {"tools": TOOLS}
    elif method == "initialize":
        info = {"name": "minimal", "version": "1"}
        reply["result"] = {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": info,
        }
    elif method != "ping":
        reply = {"error": {"code": -32601, "message": "Method not found"}}
    sys.stdout.buffer.write(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}).encode() + b"\n")
    sys.stdout.buffer.flush()
