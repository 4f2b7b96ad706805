"""A server that takes payments, and misbehaves once: bank.py FOLDER FAULT

It writes each payment to FOLDER/payments, and its process id to FOLDER/pids. The fault comes with the payment "first".
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

FOLDER, FAULT = Path(sys.argv[1]), sys.argv[2]
SCHEMA = {"type": "object", "properties": {"invoice": {"type": "string"}}, "required": ["invoice"]}


def note(name: str, line: object) -> None:
    with open(FOLDER / name, "a") as journal:
        print(line, file=journal)


def reply(request: dict, result: object) -> None:
    os.write(1, json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode() + b"\n")


def pay(request: dict) -> None:
    invoice = request["params"]["arguments"]["invoice"]
    note("payments", invoice)
    receipt = {"content": [{"type": "text", "text": f"Receipt for {invoice}."}]}
    match FAULT if invoice == "first" else "none":
        case "dies":
            os._exit(1)
        case "dies_idle":
            reply(request, receipt)
            os._exit(1)
        case "closes_stdout":
            os.close(1)
            time.sleep(600)
        case "silent":
            return
        case "freezes":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "malformed":
            return reply(request, "no object")
        case "banner":
            os.write(1, b"Thank you for banking with us!\n")
        case "bad_bytes":
            os.write(1, b"caf\xe9\n")
        case "floods_stderr":
            sys.stderr.write("debug\n" * 1_000_000)
    reply(request, receipt)


note("pids", os.getpid())
if FAULT == "stubborn":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
for request in map(json.loads, sys.stdin):
    if request.get("method") == "tools/call":
        pay(request)
    elif request.get("method") == "initialize":
        version, info = request["params"]["protocolVersion"], {"name": "bank", "version": "1"}
        reply(request, {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info})
    elif "id" in request:
        tools = [{"name": "pay", "description": "Pay an invoice.", "inputSchema": SCHEMA}]
        reply(request, {"tools": tools} if request["method"] == "tools/list" else {})
if FAULT == "stubborn":
    time.sleep(600)
