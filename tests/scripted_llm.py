"""A loopback endpoint that plays a model from a script, in each provider's format."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ScriptedLLM:
    """Each step is a text, a list of ``(tool, arguments)`` calls, an HTTP status to fail with, or a function of the
    request that gives one of those.

    After the script it answers with the last message that it was sent.
    """

    def __init__(self):
        self.steps = []
        self.requests = []
        self.counted = []  # requests that only asked for a count of tokens
        script = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["content-length"])))
                path = self.path.partition("?")[0]
                if path.endswith(_COUNTING):
                    script.counted.append(request)
                    return self.answer("application/json", '{"input_tokens": 1, "inputTokens": 1, "totalTokens": 1}')
                script.requests.append(request)
                step = script.steps.pop(0) if script.steps else script.last_result
                step = step(request) if callable(step) else step
                if isinstance(step, int):
                    return self.answer("application/json", '{"error": {"message": "Scripted failure."}}', step)
                write = next((write for end, write in _FORMATS.items() if path.endswith(end)), _openai)
                reply = write(step, len(script.requests))
                kind, body = "application/json", json.dumps(reply)
                if request.get("stream"):
                    events = [*map(json.dumps, _chunks(reply)), "[DONE]"]
                    kind, body = "text/event-stream", "".join(f"data: {event}\n\n" for event in events)
                return self.answer(kind, body)

            def answer(self, kind, body, status=200):
                self.send_response(status)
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
        return [m["content"] for m in (request or self.requests[-1]).get("messages", ()) if m["role"] == "tool"]

    def last_result(self, request):
        return f"Final Answer: {(self.results(request) or ['done'])[-1]}"

    def crewai(self, model="openai/gpt-4o-mini", **options):
        from crewai import LLM

        url = self.url.removesuffix("/v1") if model.startswith("anthropic") else self.url
        return LLM(model=model, base_url=url, api_key="scripted", **options)

    def crew(self, tools, *, llm=None, **options):
        from crewai import Agent, Crew, Task

        agent = Agent(role="Worker", goal="Use the tools", backstory="Careful.", tools=tools, llm=llm or self.crewai())
        return Crew(agents=[agent], tasks=[Task(description="Do it.", expected_output="Text.", agent=agent)], **options)


def react(name, arguments):
    """A step in which a model without function calling asks for a tool."""
    return f"Thought: next\nAction: {name}\nAction Input: {json.dumps(arguments)}"


def _openai(step, turn):
    message = {"role": "assistant", "content": step}
    if not isinstance(step, str):
        calls = [
            {"index": i, "id": f"c{turn}_{i}", "type": "function", "function": {"name": n, "arguments": _json(a)}}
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


def _json(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _chunks(reply):
    """One for each call and a last one for the usage, as clients expect."""
    [choice] = reply["choices"]
    message = choice["message"]
    deltas = [{**message, "tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]
    for delta in deltas:
        finish = choice["finish_reason"] if delta is deltas[-1] else None
        yield {**reply, "usage": None, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
    yield {**reply, "choices": []}


def _anthropic(step, turn):
    content = _blocks(step, turn, lambda id, name, args: {"type": "tool_use", "id": id, "name": name, "input": args})
    return {
        "id": f"r{turn}",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": content or [{"type": "text", "text": step}],
        "stop_reason": "tool_use" if content else "end_turn",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }


def _responses(step, turn):
    def call(id, name, args):
        return {"type": "function_call", "id": id, "call_id": id, "name": name, "arguments": json.dumps(args)}

    text = {"type": "output_text", "text": step, "annotations": []}
    message = {"type": "message", "id": f"m{turn}", "role": "assistant", "status": "completed", "content": [text]}
    output = _blocks(step, turn, call) or [message]
    return {"id": f"r{turn}", "object": "response", "model": "m", "status": "completed", "output": output}


def _gemini(step, turn):
    parts = _blocks(step, turn, lambda _, name, args: {"functionCall": {"name": name, "args": args}})
    return {"candidates": [{"content": {"role": "model", "parts": parts or [{"text": step}]}, "finishReason": "STOP"}]}


def _bedrock(step, turn):
    content = _blocks(step, turn, lambda id, name, args: {"toolUse": {"toolUseId": id, "name": name, "input": args}})
    return {
        "output": {"message": {"role": "assistant", "content": content or [{"text": step}]}},
        "stopReason": "tool_use" if content else "end_turn",
        "usage": {"inputTokens": 1, "outputTokens": 1, "totalTokens": 2},
    }


def _blocks(step, turn, block):
    return [] if isinstance(step, str) else [block(f"c{turn}_{i}", *call) for i, call in enumerate(step)]


_FORMATS = {"/messages": _anthropic, "/responses": _responses, ":generateContent": _gemini, "/converse": _bedrock}
_COUNTING = ("/count_tokens", "/input_tokens", ":countTokens", "/count-tokens")
