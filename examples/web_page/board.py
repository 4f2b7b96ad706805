"""Shows a visitor's calls or questions: the latest in full, and earlier ones below it.

Work runs apart from Gradio's events and writes only to its own ``Job``. One listener draws them all, so that a slow
result cannot take the place of a newer one.
"""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

from crewai_mcp_toolbox import Progress

from .markup import as_text, printable, shorten

KEPT = 10
SHOWN = 20_000  # characters of a result; a text box with megabytes in it freezes the tab
BUSY, IDLE = 0.4, 2.0  # seconds between looks at the jobs

SAVE = """(saved) => {
    if (!saved) return;
    const href = URL.createObjectURL(new Blob([saved.text], { type: "text/plain" }));
    Object.assign(document.createElement("a"), { href, download: saved.name }).click();
    URL.revokeObjectURL(href);
}"""


class Job:
    """One call or question. Its first outcome stands."""

    def __init__(self, title: str, detail: str = "") -> None:
        self.title, self.detail = title, detail
        self.number = 0
        self.state, self.text, self.pictures = "RUNNING", "", ""
        self.progress: Progress | None = None
        self.ended = threading.Event()
        self.lock = threading.RLock()
        self._began, self._seconds = time.monotonic(), 0.0

    def end(self, state: str, text: str, pictures: str = "") -> None:
        with self.lock:
            if not self.ended.is_set():
                self.state, self.text, self.pictures = state, printable(text), pictures
                self._seconds = time.monotonic() - self._began
                self.ended.set()

    def fail(self, why: str) -> None:
        self.end("FAILED", f"Error: {why}")

    def cancel(self) -> None:
        self.end("CANCELLED", "Cancelled.")

    def card(self, *, with_outcome: bool = False) -> str:
        with self.lock:
            html = f'<b>{self.number}. {as_text(self.title)}</b><span class="state {self.state}">{self.state}</span>'
            html += f' <span class="detail">{self._seconds:.2f} s</span>' if self.ended.is_set() else ""
            html += f'<div class="detail">{as_text(self.detail)}</div>' if self.detail else ""
            if not self.ended.is_set():
                html += progress_bar(self.progress)
            elif not self.text:
                html += '<div class="detail">The result is empty.</div>'
            elif with_outcome:
                html += f"<pre>{as_text(shorten(self.text, SHOWN))}</pre>{self.pictures}"
            role = ' role="alert"' if self.state == "FAILED" and not with_outcome else ""
            return f'<div class="card {self.state}"{role}>{html}</div>'


def progress_bar(report: Progress | None) -> str:
    if report is None:
        return "<progress></progress>"
    amount = f' value="{report.progress:g}" max="{report.total:g}"' if report.total else ""
    count = f"{report.progress:.10g} of {report.total:.10g}" if report.total else f"{report.progress:.10g}"
    words = " · ".join(filter(None, [count, report.message]))
    return f'<progress{amount}></progress><div class="detail">{as_text(words)}</div>'


class History:
    """One visitor's jobs, newest first, and what their browser was last sent."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.drawn: Sequence[Any] = [None] * 7

    def add(self, job: Job) -> None:
        job.number = self.jobs[0].number + 1 if self.jobs else 1
        self.jobs = [each for i, each in enumerate([job, *self.jobs]) if i <= KEPT or not each.ended.is_set()]

    def cancel(self) -> None:
        for job in self.jobs:
            job.cancel()

    def latest_as_file(self) -> dict[str, str]:
        return {"name": f"result-{self.jobs[0].number}.txt", "text": self.jobs[0].text}

    def changes(self) -> list[Any]:
        """Only what differs is sent, which keeps a selection or a scroll position in the rest."""
        if not (jobs := self.jobs):
            return [gr.skip()] * 7
        running = not all(job.ended.is_set() for job in jobs)
        with jobs[0].lock:
            latest = [jobs[0].card(), shorten(jobs[0].text, SHOWN), jobs[0].pictures]
            is_cut = len(jobs[0].text) > SHOWN
        earlier = "".join(job.card(with_outcome=True) for job in jobs[1:])
        before, self.drawn = self.drawn, [*latest, earlier, is_cut, running, running]
        now = [*latest, earlier, gr.update(visible=is_cut), gr.update(visible=running), BUSY if running else IDLE]
        return [gr.skip() if new == old else value for value, new, old in zip(now, self.drawn, before, strict=True)]


class Board:
    """Make it before the controls that start its jobs, and ``render`` it where it belongs."""

    def __init__(self, label: str, lines: int, max_lines: int) -> None:
        self._label, self._lines = label, {"lines": lines, "max_lines": max_lines}
        self._history = gr.State(History())
        self._count = gr.State(0)

    def render(self, pictures_id: str | None = None) -> None:
        name = self._label.lower()
        with gr.Column(elem_classes="board"):
            latest = gr.HTML(elem_id=f"latest-{name}", elem_classes="latest", padding=False)
            cancel = gr.Button("Cancel what is running", size="sm", visible=False)
            text = gr.Textbox(label=self._label, interactive=False, autoscroll=False, elem_id=name, **self._lines)
            save = gr.Button(f"Save the whole {name}", size="sm", visible=False)
            pictures = gr.HTML(elem_id=pictures_id, padding=False)
            earlier = gr.HTML(elem_id=f"earlier-{name}s", padding=False)
        cancel.click(History.cancel, self._history, show_progress="hidden")
        saved = gr.JSON(visible=False)  # carries the text to the browser, so that no copy is left on the server's disk
        save.click(History.latest_as_file, self._history, saved, show_progress="hidden").then(None, saved, js=SAVE)
        timer = gr.Timer(IDLE)
        gr.on(
            [timer.tick, self._count.change],
            History.changes,
            self._history,
            [latest, text, pictures, earlier, save, cancel, timer],
            show_progress="hidden",
            trigger_mode="always_last",
        )

    def start_on(self, button: gr.Button, start: Callable[[dict[Any, Any]], Job], inputs: set[Any]) -> None:
        """``start`` gets each input's value, and must not wait for the job."""

        def add(form: dict[Any, Any]) -> int:
            job = start(form)
            form[self._history].add(job)
            job.ended.wait(0.2)  # a quick one is drawn once, and at once
            return job.number

        button.click(
            add,
            {*inputs, self._history},
            self._count,
            show_progress="hidden",
            concurrency_limit=None,
            trigger_mode="multiple",  # by default, a click is dropped while the last one is pending
        )
