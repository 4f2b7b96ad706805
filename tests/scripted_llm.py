"""A loopback endpoint that plays a model from a script, in OpenAI's or Anthropic's format."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ScriptedLLM:
    """Each step is a text, a list of ``(tool, arguments)`` calls, or a function of the request that gives either.

    After the script it answers with the last message that it was sent.
    """

    def __init__(self):
        self.steps = []
        self.requests = []
        script = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["content-length"])))
                script.requests.append(request)
                step = script.steps.pop(0) if script.steps else script.last_result
                step = step(request) if callable(step) else step
                reply = (_anthropic if self.path.endswith("/messages") else _openai)(step, len(script.requests))
                kind, body = "application/json", json.dumps(reply)
                if request.get("stream"):
                    choice = reply["choices"][0]
                    choice["delta"] = choice.pop("message")
                    kind, body = "text/event-stream", f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n"
                self.send_response(200)
                self.send_header("content-type", kind)
                self.send_header("content-length", str(len(body.encode())))
                self.end_headers()
                self.wfile.write(body.encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.02,))
        self._thread.start()
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        self.env = {"OPENAI_API_KEY": "scripted", "OPENAI_BASE_URL": self.url, "OPENAI_API_BASE": self.url}

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def results(self, request=None):
        """The tool results that the model has been shown."""
        return [m["content"] for m in (request or self.requests[-1])["messages"] if m["role"] == "tool"]

    def last_result(self, request):
        return f"Final Answer: {(self.results(request) or ['done'])[-1]}"

    def crewai(self, model="openai/gpt-4o-mini"):
        from crewai import LLM

        url = self.url.removesuffix("/v1") if model.startswith("anthropic") else self.url
        return LLM(model=model, base_url=url, api_key="scripted")

    def crew(self, tools, *, llm=None, **options):
        from crewai import Agent, Crew, Task

        agent = Agent(role="Worker", goal="Use the tools", backstory="Careful.", tools=tools, llm=llm or self.crewai())
        return Crew(agents=[agent], tasks=[Task(description="Do it.", expected_output="Text.", agent=agent)], **options)


def _openai(step, turn):
    message = {"role": "assistant", "content": step}
    if not isinstance(step, str):
        calls = [
            {"index": i, "id": f"c{turn}_{i}", "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
            for i, (n, a) in enumerate(step)
        ]
        message = {"role": "assistant", "content": None, "tool_calls": calls}
    choice = {"index": 0, "message": message, "finish_reason": "stop" if isinstance(step, str) else "tool_calls"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return {
        "id": f"r{turn}",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [choice],
        "usage": usage,
    }


def _anthropic(step, turn):
    return {
        "id": f"r{turn}",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [{"type": "text", "text": step}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }
