"""Calls from many threads, on stdio and HTTP, amid seeded faults. Exits with 1 if any guarantee breaks.

The faults are kills, freezes, short timeouts, backlogs that are cancelled, and moments with no free descriptor.
The calls take turns at going through nothing, sync middleware and async middleware, and all need approval.
"""

import argparse
import asyncio
import collections
import contextlib
import faulthandler
import itertools
import os
import random
import resource
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator

import psutil

from crewai_mcp_toolbox import (
    MCPClient,
    MCPConnectionError,
    MCPProcessError,
    MCPTimeoutError,
    MCPToolDeniedError,
    ToolCall,
    ToolResult,
)
from evidence import HOST, Checks, HTTPServer, Journal, Usage, new_journal, usage, verdict

CONFIG = {"max_respawns": 10**6, "per_call_timeout": 0.5, "health_check_interval": 0.1, "health_check_timeout": 0.2}
THREADS = 32
HANG = 40  # seconds; no call may take this long, and no recovery, whatever happens to the server
BACKLOG, PADDING = 400, "x" * 20_000
DESCRIPTORS = 256
# The most of a backlog that can have left us: a full pipe, or a request on each connection that the limit allows.
IN_TRANSIT = {"stdio": 20, "http": DESCRIPTORS // 4}
ANSWERED, WRONG, UNSENT, FAILED = 1, 2, 3, 4


def comes_true(condition: Callable[[], object], seconds: float = HANG) -> bool:
    until = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < until:
        time.sleep(0.01)
    return bool(holds)


@contextlib.contextmanager
def no_descriptors() -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            while True:
                held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield


def passing(call: ToolCall, proceed: Callable[[ToolCall], ToolResult]) -> ToolResult:
    return proceed(call)


async def awaiting(call: ToolCall, proceed: Callable[[ToolCall], Awaitable[ToolResult]]) -> ToolResult:
    return await proceed(call)


class Storm:
    def __init__(self, calls: int, seed: int, journal: Journal, http: HTTPServer | None) -> None:
        self.kind = "http" if http else "stdio"
        self.client = MCPClient(**({"url": http.url} if http else journal.entry()), config=CONFIG, approve=self.approve)
        self.views = [self.client, *(self.client.select(middleware=[each]) for each in (passing, awaiting))]
        self.approved = bytearray(calls)
        self.seed, self.journal, self.http = seed, journal, http
        self.chance = random.Random(seed)
        self.fates = bytearray(b"\0" * calls)  # allocated up front, so that our own book-keeping does not grow
        self.backlog_numbers = itertools.count(calls)
        self.slowest = [0.0] * THREADS
        self.struck: collections.Counter[str] = collections.Counter()
        self.surprises: collections.Counter[str] = collections.Counter()
        self.most_late = self.stuck = 0
        self.faults = self.deal()

    def approve(self, call: ToolCall) -> bool:
        """One call in fifty is denied."""
        if (n := call.arguments["n"]) >= len(self.approved):
            return True
        self.approved[n] = n % 50 != 7
        return bool(self.approved[n])

    def phases(self) -> list[Usage]:
        self.backlog()  # so that the memory which one needs is in the first sample
        return [self.phase(range(*ends)) for ends in itertools.pairwise(len(self.fates) * n // 4 for n in range(5))]

    async def serve(self) -> list[Usage]:
        """The client is opened on a loop, as in a service, so that async middleware runs there."""
        async with self.client:
            return await asyncio.to_thread(self.phases)

    def run(self) -> Checks:
        calls, began = len(self.fates), time.monotonic()
        samples = asyncio.run(self.serve())
        fates, ran = self.fates, self.journal.calls()
        print(
            f"{self.kind}: {calls} calls in {time.monotonic() - began:.0f} s, {fates.count(ANSWERED)} answered; "
            f"{dict(self.struck)}; {len(self.journal.launches())} servers; slowest {max(self.slowest):.1f} s; "
            f"at most {self.most_late} of {BACKLOG} ran after their cancellation\n"
            f"threads/descriptors/MB after each quarter: {samples}",
            *self.surprises.items(),
        )
        checks = {
            "every call ended, none hung": not fates.count(0) and max(self.slowest) < HANG,
            "every error was one of a lost server, a timeout or a denial": not self.surprises,
            "each fault struck, and most calls were answered": len(self.struck) == 4
            and fates.count(FAILED) > 0
            and fates.count(ANSWERED) > calls / 2,
            "the server was found out and replaced after each fault": not self.stuck,
            "no reply went to the wrong caller": not fates.count(WRONG),
            "no call ran twice": len(set(ran)) == len(ran),
            "no call that was reported unsent ran": not any(n < calls and fates[n] == UNSENT for n in ran),
            "no call ran unapproved": all(self.approved[n] for n in ran if n < calls),
            "no cancelled call was sent afterwards": self.most_late <= IN_TRANSIT[self.kind],
            "threads, descriptors and memory stayed flat": samples[-1].is_flat_since(samples[0]),
        }
        return {f"{self.kind}: {check}": holds for check, holds in checks.items()}

    def phase(self, numbers: range) -> Usage:
        threads = [threading.Thread(target=self.work, args=(index, numbers)) for index in range(THREADS)]
        for thread in threads:
            thread.start()
        while True:
            time.sleep(self.chance.uniform(0.05, 0.6))
            (fault := next(self.faults))()
            self.struck[fault.__name__] += 1
            self.stuck += not comes_true(self.client.ready)
            if not any(thread.is_alive() for thread in threads):
                break
        self.client.restart()
        time.sleep(1)  # the log's thread lingers
        return usage()

    def work(self, index: int, numbers: range) -> None:
        chance = random.Random(f"{self.seed}/{numbers.start}/{index}")
        for n in numbers[index::THREADS]:
            began, timeout = time.monotonic(), chance.uniform(0.0005, 0.01) if chance.random() < 0.01 else None
            try:
                answer = self.views[n % 3].call_tool("work", {"n": n}, timeout=timeout)
                self.fates[n] = ANSWERED if answer.text == str(n) else WRONG
            except (MCPConnectionError, MCPProcessError, MCPTimeoutError, MCPToolDeniedError) as error:
                self.fates[n] = FAILED if getattr(error, "sent", "Nothing was sent" not in str(error)) else UNSENT
            except Exception as error:
                self.fates[n] = FAILED
                self.surprises[repr(error)] += 1
            self.slowest[index] = max(self.slowest[index], time.monotonic() - began)

    def deal(self) -> Iterator[Callable[[], None]]:
        """Each kind once, so that a short run has them all, and then by chance."""
        kinds = [self.kill, self.freeze, self.backlog, self.shortage]
        yield from kinds
        while True:
            yield self.chance.choices(kinds, [70, 10, 10, 10])[0]

    def victim(self) -> psutil.Process:
        while True:
            with contextlib.suppress(psutil.NoSuchProcess):
                if (process := psutil.Process(self.journal.launches()[-1])).ppid() == HOST.pid:  # ids are reused
                    return process
            time.sleep(0.01)

    def kill(self) -> None:
        if self.http:
            self.http.kill()
            return self.http.start()
        with contextlib.suppress(psutil.NoSuchProcess):
            (victim := self.victim()).kill()
            self.stuck += not comes_true(lambda: not victim.is_running())

    def freeze(self) -> None:
        """It is left for the health check to find."""
        with contextlib.suppress(psutil.NoSuchProcess):
            (victim := self.victim()).suspend()
            self.stuck += not comes_true(lambda: not (self.client.ready() if self.http else victim.is_running()))
            victim.resume()

    def backlog(self) -> None:
        """Calls pile up before a server that does not read, and are cancelled. Then it reads again."""
        numbers, victim = set(itertools.islice(self.backlog_numbers, BACKLOG)), self.victim()
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.suspend()
        futures = [self.client.submit("work", {"n": n, "padding": PADDING}, timeout=HANG) for n in numbers]
        # Not all of them get that far if another call times out first, since the rest are then held back.
        comes_true(lambda: self.client.status()[0].in_flight >= BACKLOG or any(each.done() for each in futures), 1)
        time.sleep(0.1)  # for the first of them to be written
        for future in futures:
            future.cancel()
        self.client.status()  # the worker answers this after it has heard of the cancellations
        mark = self.journal.mark()
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.resume()
        self.client.submit("work", {"n": next(self.backlog_numbers)}, timeout=HANG).exception()
        time.sleep(0.1)  # over HTTP that call may overtake the others
        self.most_late = max(self.most_late, len(numbers.intersection(self.journal.calls(mark))))

    def shortage(self) -> None:
        """Half of them begin with a kill, so that the respawn or the reconnection runs into it."""
        victim, kills = self.victim(), self.chance.random() < 0.5
        if kills:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
        with no_descriptors():
            time.sleep(self.chance.uniform(0.1, 0.6))
        if kills and self.http:
            self.kill()


def storm(calls: int, seed: int, *, over_http: bool) -> Checks:
    with new_journal() as journal:
        with contextlib.closing(HTTPServer(journal)) if over_http else contextlib.nullcontext() as http:
            checks = Storm(calls, seed, journal, http).run()
        left = journal.survivors() or HOST.children(recursive=True)
    return {**checks, f"{'http' if over_http else 'stdio'}: no process is left": not left}


def cycles(count: int) -> Checks:
    samples = []
    with new_journal() as journal:
        for rounds in (10, count):
            for n in range(rounds):
                with MCPClient(**journal.entry()) as client:
                    assert client.call_tool("work", {"n": n}).text == str(n)
            samples.append(usage())
    print(f"threads/descriptors/MB before and after {count} open/close cycles: {samples}")
    return {"opening and closing leaks nothing": samples[1].is_flat_since(samples[0]) and not HOST.children(True)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--calls", type=int, default=200_000, help="in all")
    parser.add_argument("--http-share", type=float, default=0.1, help="of those, how many go over HTTP")
    parser.add_argument("--cycles", type=int, default=500, help="of opening and closing a client")
    parser.add_argument("--seed", type=int, default=1, help="of the faults and their pauses")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    faulthandler.dump_traceback_later(300 + options.calls / 100 + options.cycles, exit=True)  # a true hang
    remote, results = round(options.calls * options.http_share), {}
    for share, is_remote in ((options.calls - remote, False), (remote, True)):
        if share:
            results.update(storm(share, options.seed, over_http=is_remote))
    sys.exit(verdict({**results, **cycles(options.cycles)}))
