"""A real stdio server that misbehaves to order, and journals all that it does.

Usage: faulty.py FOLDER. FOLDER/plan.json lists the options of each launch; the last entry repeats.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])
JOURNAL = os.open(FOLDER / "journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0))
LAUNCH = (FOLDER / "journal").read_bytes().count(b'"launch"')
PLANS = json.loads((FOLDER / "plan.json").read_text())
PLAN = PLANS[min(LAUNCH, len(PLANS) - 1)]
WRITING = threading.Lock()
ANSWERS = {}
NAMES = (
    "echo sleep crash close_stdout stop_reading big endless raw result error stderr flood progress relist elicit env"
)
tools = PLAN.get("tools", NAMES.split())


def note(event, **details):
    os.write(JOURNAL, json.dumps({"event": event, "pid": os.getpid(), **details}).encode() + b"\n")


def write(data):
    with WRITING:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def send(**message):
    message = {"jsonrpc": "2.0", **message}
    if PLAN.get("id_last"):  # as the TypeScript SDK writes it
        message = dict(reversed(message.items()))
    if PLAN.get("noise"):
        write(b'Welcome!\n\n\xff\xfe\x00\n{"id": 2, "level": "info"}\n[1, 2]\n42\n{"jsonrpc": "2.0"}\n')
    write(json.dumps(message).encode() + (b"\r\n" if PLAN.get("noise") else b"\n"))


def text(value):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}


def wait_for_gate():
    while not (FOLDER / "gate").exists():
        time.sleep(0.01)


def call(request_id, name, args, meta):
    global tools
    if name == "sleep":
        time.sleep(args.get("seconds", 600))
    elif name == "crash":
        if args.get("reply_first"):
            send(id=request_id, result=text("last words"))
        print("dying now", file=sys.stderr, flush=True)
        os._exit(args.get("code", 1))
    elif name == "close_stdout":
        os.close(1)
        time.sleep(600)
    elif name == "close_stdin":
        os.close(0)
        send(id=request_id, result=text("closed"))
        time.sleep(600)
    elif name == "hold":
        wait_for_gate()
    elif name == "big":
        return text("x" * args["size"])
    elif name == "endless":
        while True:
            write(b"x" * 65536)
    elif name == "raw":
        for line in args["lines"]:
            write(line.replace("$ID", str(request_id)).encode("latin-1") + b"\n")
        return None
    elif name == "result":
        return args["result"]
    elif name == "error":
        return send(id=request_id, error={"code": -32000, "message": args.get("message", "it broke")})
    elif name == "stderr":
        print(args.get("text", "e" * 99 + "\n") * args.get("times", 1), file=sys.stderr, flush=True)
    elif name == "flood":
        message = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "hello"}}
        write((json.dumps(message).encode() + b"\n") * args["count"])
    elif name == "progress":
        for step in (1, 2, 3):
            params = {"progressToken": meta.get("progressToken"), "progress": step, "total": 3, "message": f"s{step}"}
            send(method="notifications/progress", params=params)
    elif name == "relist":
        tools = args["tools"]
        if args.get("announce", True):
            send(method="notifications/tools/list_changed")
    elif name == "elicit":
        ANSWERS[f"q{request_id}"] = request_id
        return send(id=f"q{request_id}", method=args.get("method", "elicitation/create"), params=args.get("params", {}))
    elif name == "env":
        return text({"env": dict(os.environ), "cwd": os.getcwd(), "argv": sys.argv[2:]})
    return text(args)


def page(key, items, params):
    start, size = int(params.get("cursor", 0)), PLAN.get("page", 10**6)
    result = {key: items[start : start + size]}
    if PLAN.get("cursor") == "circle":
        result["nextCursor"] = "0"
    elif PLAN.get("cursor") == "endless" or start + size < len(items):
        result["nextCursor"] = str(start + size)
    return result


def answer(request_id, method, params):
    if method == "initialize":
        note("initialize", capabilities=params["capabilities"])
        if PLAN.get("handshake") == "die":
            sys.stderr.write("handshake trouble\n")
            os._exit(4)
        if PLAN.get("handshake") == "ignore":
            return None
        version = PLAN.get("version", params["protocolVersion"])
        capabilities = PLAN.get("capabilities", {"tools": {"listChanged": True}})
        return {"protocolVersion": version, "capabilities": capabilities, "serverInfo": {"name": "f", "version": "1"}}
    if method == "tools/list":
        note("list")
        specs = [{"inputSchema": {"type": "object"}, **({"name": t} if isinstance(t, str) else t)} for t in tools]
        return page("tools", specs, params)
    if method == "tools/call":
        return call(request_id, params["name"], params.get("arguments", {}), params.get("_meta", {}))
    if method == "resources/list":
        return page("resources", [{"uri": uri, "name": uri} for uri in PLAN["resources"]], params)
    if method == "resources/read":
        return {"contents": [{"uri": params["uri"], "text": PLAN["resources"][params["uri"]]}]}
    if method == "prompts/list":
        return page("prompts", [{"name": name} for name in PLAN["prompts"]], params)
    if method == "prompts/get":
        return {"messages": [{"role": "user", "content": text(params["arguments"])["content"][0]}]}
    if method == "ping":
        note("ping")
        if PLAN.get("ping") != "reject":
            return None if PLAN.get("ping") == "ignore" else {}
    return send(id=request_id, error={"code": -32601, "message": "Method not found"})


def serve(request):
    result = answer(request["id"], request["method"], request.get("params") or {})
    if result is not None:
        send(id=request["id"], result=result)
        if PLAN.get("note_replies"):
            note("reply", id=request["id"])


def leave_children():
    """One in our group, one in a group of its own, one in a session of its own, and a daemon with no parent."""
    nap = ["sh", "-c", "trap '' TERM; exec sleep 600"]
    for options in ({}, {"preexec_fn": os.setpgrp, "env": {}}, {"start_new_session": True}):
        note("child", child=subprocess.Popen(nap, **options).pid)
    daemon = subprocess.run(["sh", "-c", "sleep 600 >&2 & echo $!"], stdout=subprocess.PIPE, start_new_session=True)
    note("child", child=int(daemon.stdout))


def leave_children_on_windows():
    """The same four, as near as Windows has them."""
    nap = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
    for flags in (0, subprocess.CREATE_NEW_PROCESS_GROUP, subprocess.DETACHED_PROCESS):
        note("child", child=subprocess.Popen(nap, stdin=0, stdout=1, stderr=2, creationflags=flags).pid)
    parent = f"import subprocess; print(subprocess.Popen({nap!r}, stdout=subprocess.DEVNULL).pid)"
    note("child", child=int(subprocess.check_output([sys.executable, "-S", "-c", parent])))


def main():
    note("launch")
    if PLAN.get("children"):
        leave_children_on_windows() if sys.platform == "win32" else leave_children()
    if PLAN.get("stubborn"):
        signal.signal(signal.SIGTERM, lambda *_: note("sigterm"))
    if "exit" in PLAN:
        print(PLAN.get("stderr", "cannot start: no database"), file=sys.stderr)
        sys.exit(PLAN["exit"])
    time.sleep(PLAN.get("boot", 0))
    if PLAN.get("gate"):
        wait_for_gate()
    for line in sys.stdin.buffer:
        message = json.loads(line)
        method, params = message.get("method"), message.get("params") or {}
        if method is None:
            send(id=ANSWERS.pop(message["id"]), result=text(message.get("result") or message["error"]))
        elif method == "notifications/cancelled":
            note("cancelled", id=params["requestId"])
        elif method == "tools/call":
            note(
                "call", id=message["id"], tool=params["name"], args=params.get("arguments") if len(line) < 1e5 else None
            )
            if PLAN.get("blocking") or params["name"] not in ("sleep", "big"):
                serve(message)
            else:
                threading.Thread(target=serve, args=(message,), daemon=True).start()
            if params["name"] == "stop_reading":
                sys.stdin.buffer.read(params.get("arguments", {}).get("after_bytes", 0))
                note("stopped_reading")
                time.sleep(600)
        elif "id" in message:
            serve(message)
    note("eof")
    while PLAN.get("stubborn"):
        time.sleep(1)
    os._exit(0)


main()
