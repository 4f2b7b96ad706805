"""The question box, answered by a crew that has the page's tools."""

import contextlib
import importlib
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any

import gradio as gr

from crewai_mcp_toolbox import MCPToolDeniedError, MCPToolInputError, MCPToolSet, ToolCall, ToolResult

from .board import Board, Job
from .markup import shorten
from .parameters import as_json

MODEL_TIMEOUT = 60.0
HTML = re.compile(r"\W*<(!doctype|!--|html|head|body|h1|title|meta|script|div)", re.IGNORECASE)
SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
SECRET_TEXT = re.compile(r"\bsk-[\w*.-]+|(?<=Bearer )\S+|(?<=://)[^/@\s]+(?=@)|(?<=key=)[^&\s]+")


def without_secrets(text: str) -> str:
    """A provider's message may quote the key, or a part of it."""
    secrets = [value.strip() for name, value in os.environ.items() if SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) >= 6 else text
    return SECRET_TEXT.sub("***", text)


def html_in(error: BaseException) -> str | None:
    """The web page that came in place of a model's reply, if that is what the error is about.

    A provider's SDK raises an error that has the response. Under HTTP 200 it returns the text, and CrewAI trips on it.
    """
    body = getattr(error, "obj", None)
    with contextlib.suppress(AttributeError, RuntimeError):  # there is no response, or it was not read
        body = error.response.text
    return body if isinstance(body, str) and HTML.match(body) else None


def cause_of(error: BaseException) -> str:
    """The message, and the first cause if that adds to it: "Connection error" alone says too little."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    if page := next(filter(None, map(html_in, chain)), None):
        title = re.search(r"<title>([^<]{1,200})", page, re.IGNORECASE)
        words = f"Its endpoint answered with an HTML page{f' ({title[1].strip()})' if title else ''}, not with JSON."
        words += " Check the address, such as OPENAI_BASE_URL, which usually ends in /v1, and any proxy or login."
    else:
        words = f"{type(error).__name__}: {error}" + ("" if str(chain[-1]) in str(error) else f" ({chain[-1]})")
    return shorten(without_secrets(words), 2000)


def endpoint_for(model: str) -> dict[str, str]:
    """CrewAI takes openai/NAME, for a name that OpenAI lacks, to a local server only if it is given the address."""
    url = os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_BASE")
    if not (url and model.startswith("openai/")):
        return {}
    return {"base_url": url, "api_key": os.environ.get("OPENAI_API_KEY") or "none"}  # a local server needs no key


class Question(Job):
    def __init__(self, toolset: MCPToolSet, model: str, timeout: float, text: str) -> None:
        super().__init__(shorten(text, 300))
        self._model, self._timeout = model, timeout
        self._calls: list[list[str]] = []  # each call in words, and how it went
        self._silent_since = time.monotonic()
        threading.Thread(target=self._answer, args=(toolset, text), name=__name__, daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def fail(self, why: str) -> None:
        with self.lock:
            super().fail(f"{why}\n\n{self._already_run()}")

    def cancel(self) -> None:
        with self.lock:
            self.end("CANCELLED", f"Cancelled.\n\n{self._already_run()}")

    def _already_run(self) -> str:
        lines = [f"{call}: {outcome}" for call, outcome in self._calls]
        return "\n".join(["These tools had already been called:", *lines]) if lines else "No tool had been called."

    def _answer(self, toolset: MCPToolSet, text: str) -> None:
        from crewai import LLM, Agent, Crew, Task

        try:
            # The timeout frees this thread once _watch has given up.
            llm = LLM(self._model, timeout=self._timeout + 1, **endpoint_for(self._model))
            agent = Agent(
                role="Assistant",
                goal="Answer with the tools",
                backstory="Careful.",
                llm=llm,
                tools=toolset.tools.select(middleware=[self._record]),
                max_retry_limit=0,  # the visitor is told of a failure at once, and can ask again
            )
            task = Task(description=text, expected_output="A short answer.", agent=agent)
            self.end("DONE", str(Crew(agents=[agent], tasks=[task]).kickoff()))
        except Exception as error:
            self.fail(f"the crew with model {self._model} failed. {cause_of(error)}")

    def _record(self, call: ToolCall, proceed: Callable[[ToolCall], ToolResult]) -> ToolResult:
        entry = [f"{call.tool.name} {shorten(as_json(call.arguments), 200)}", "running"]
        with self.lock:
            if self.ended.is_set():  # the visitor has been told what ran, so nothing more may
                raise MCPToolDeniedError("The question was withdrawn. Call no more tools.")
            self._calls.append(entry)
            self._note(entry, "running")
        outcome = "failed"
        try:
            result = proceed(call)
            outcome = "done"
            return result
        except MCPToolInputError:
            outcome = "refused, and not sent"
            raise
        finally:
            self._note(entry, outcome)

    def _note(self, entry: list[str], outcome: str) -> None:
        with self.lock:
            entry[1], self._silent_since = outcome, time.monotonic()
            self.detail = "\n".join(f"{call}: {outcome}" for call, outcome in self._calls)

    def _watch(self) -> None:
        """Some providers ignore ``timeout``, and a reply that trickles outlasts it. A tool's time does not count."""
        while not self.ended.wait(0.1):
            with self.lock:
                waiting = all(outcome != "running" for _, outcome in self._calls)
                if waiting and time.monotonic() - self._silent_since > self._timeout:
                    self.fail(f"the model {self._model} did not answer within {self._timeout:g} s (--model-timeout).")


def a_crew_is_running() -> bool:
    return any(thread.name == __name__ for thread in threading.enumerate())


def add_question_box(toolset: MCPToolSet, model: str, timeout: float = MODEL_TIMEOUT) -> None:
    importlib.import_module("crewai")  # takes seconds, which the first question should not be charged
    hint = f"Answered by a crew, with {model} and these tools"

    def ask(form: dict[Any, Any]) -> Job:
        if (text := form[question] or "").strip():
            return Question(toolset, model, timeout, text)
        blank = Job("No question")
        blank.fail("Type a question first.")
        return blank

    board = Board("Answer", lines=2, max_lines=8)
    with gr.Row(elem_id="questions"):
        with gr.Column(elem_id="asking"):
            question = gr.Textbox(label="Question", placeholder=hint, max_lines=8, elem_classes="enter-sends")
            board.start_on(gr.Button("Ask", elem_classes="sends"), ask, {question})
        board.render()
