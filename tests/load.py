"""Kills and restarts a service while threads call it."""

import contextlib
import itertools
import threading

from crewai_mcp_toolbox import MCPConnectionError, MCPToolError
from support import until


@contextlib.contextmanager
def under_load(call):
    """Four threads call without a pause. Yields each number's outcome."""
    outcomes, numbers, stop = {}, itertools.count(1), threading.Event()

    def work():
        while not stop.is_set():
            n = next(numbers)
            try:
                outcomes[n] = call(n)
            except MCPToolError as error:
                outcomes[n] = error

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def survives_restarts(service, call):
    with under_load(call) as outcomes:
        for restart in (True, True, False):
            mark = max(outcomes, default=0) + 4
            until(lambda mark=mark: sum(n > mark and isinstance(o, str) for n, o in list(outcomes.items())) > 10, 60)
            if restart:
                service.kill()
                service.start()
    assert all(isinstance(o, MCPConnectionError) or o.endswith(str(n)) for n, o in outcomes.items()), outcomes
    return outcomes
