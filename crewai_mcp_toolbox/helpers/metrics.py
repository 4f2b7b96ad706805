"""The toolbox's OpenTelemetry metrics, which cost nothing until the user sets a meter provider."""

from functools import lru_cache

from opentelemetry import metrics

from ..version import __version__

SCOPE = "crewai_mcp_toolbox"
SERVER = "crewai_mcp.server.name"
_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)


class Instruments:
    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = provider.get_meter(SCOPE, __version__)
        self.duration = meter.create_histogram(
            "mcp.client.operation.duration", "s", "Time of a call.", explicit_bucket_boundaries_advisory=_BUCKETS
        )
        # The conventions have no such counters, and their names are not ours to add to.
        self.in_flight = meter.create_up_down_counter("crewai_mcp.calls.in_flight", "{call}", "Calls in flight.")
        self.respawns = meter.create_counter("crewai_mcp.respawns", "{respawn}", "Respawns and reconnections.")


def instruments() -> Instruments | None:
    return _of(metrics.get_meter_provider())


@lru_cache(4)
def _of(provider: metrics.MeterProvider) -> Instruments | None:
    is_placeholder = type(provider).__module__.startswith("opentelemetry.metrics")  # the API's own, which does nothing
    return None if is_placeholder else Instruments(provider)
