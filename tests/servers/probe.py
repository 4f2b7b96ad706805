"""A stdio server with no dependency, whose one tool evaluates an expression. It shows what a server can reach."""

import json
import os
import pathlib
import socket
import sys


def connect(address, family="AF_INET", kind="SOCK_STREAM"):
    with socket.socket(getattr(socket, family), getattr(socket, kind)) as client:
        client.settimeout(5)
        client.connect(address)
    return True


def evaluate(code):
    try:
        return eval(code, {"os": os, "sys": sys, "socket": socket, "Path": pathlib.Path, "connect": connect})
    except OSError as error:
        return {"refused": str(error)}


def main():
    for line in sys.stdin:
        message = json.loads(line)
        result = {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "probe", "version": "1"},
            "tools": [{"name": "evaluate", "inputSchema": {"type": "object"}}],
        }
        if message["method"] == "tools/call":
            result = {"content": [{"type": "text", "text": json.dumps(evaluate(**message["params"]["arguments"]))}]}
        if "id" in message:
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)


if __name__ == "__main__":
    main()
