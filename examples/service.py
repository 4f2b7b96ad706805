"""A long-running service that holds one with block across all its requests. It listens on loopback.

curl localhost:8080/ask -d 'What is 25 * 16?'    a crew answers; this needs the model's key
curl localhost:8080/health                       the server's state
"""

import argparse
import contextlib
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from crewai import Agent, Crew, Task

from crewai_mcp_toolbox import MCPToolSet, ToolList


def serve(tools: ToolList, model: str, port: int) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            (status,) = tools.client.status()
            self.reply(200, {"state": status.state, "pid": status.pid, "respawns": status.respawns})

        def do_POST(self) -> None:
            question = self.rfile.read(int(self.headers.get("content-length", 0))).decode(errors="replace")
            agent = Agent(role="Calculator", goal="Answer with the tools", backstory="Careful.", llm=model, tools=tools)
            task = Task(description=question, expected_output="The answer.", agent=agent)
            try:
                self.reply(200, {"answer": Crew(agents=[agent], tasks=[task]).kickoff().raw})
            except Exception as error:
                self.reply(502, {"error": f"The model failed ({type(error).__name__}). Check --model and its key."})

        def reply(self, status: int, body: dict[str, object]) -> None:
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as http, contextlib.suppress(KeyboardInterrupt):
        http.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="gpt-4o-mini")
    parser.add_argument("--port", type=int, default=8080)
    options = parser.parse_args()
    with MCPToolSet(sys.executable, [Path(__file__).with_name("calculator_server.py")]) as calculator:
        serve(calculator, options.model, options.port)
