"""Counts what the server does, for Prometheus."""

from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from warpfuse.engine import InferenceEngine
from warpfuse.errors import Error
from warpfuse.results import Completion

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# 1, 2.5 and 5 in each decade, from 0.1 ms to 50 s.
_BUCKETS = [float(f"{digits}e{power}") for power in range(-4, 2) for digits in (1, 2.5, 5)]


class Metrics:
    """A "request" here is one choice."""

    def __init__(self, engine: InferenceEngine) -> None:
        self._engine = engine
        self._registry = registry = CollectorRegistry()

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"warpfuse_{name}", text, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"warpfuse_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"warpfuse_{name}", text, registry=registry, buckets=_BUCKETS)

        gauge("kv_cache_tokens", "The limit of the KV cache").set(engine.info.kv_cache_tokens)
        self._cache_used = gauge("kv_cache_tokens_used", "What running requests hold")
        self._running = gauge("requests_running", "Requests in the batch")
        self._waiting = gauge("requests_waiting", "Requests in the queue")
        self._prompt_tokens = counter("prompt_tokens_total", "Tokens of prompts")
        self._cached_tokens = counter("cached_tokens_total", "Those that the prefix cache held")
        self._generated_tokens = counter("generated_tokens_total", "Tokens of replies")
        self._drafted_tokens = counter("drafted_tokens_total", "Tokens of drafts, right or wrong")
        self._speculated_tokens = counter("speculated_tokens_total", "Those that were kept")
        self._ends = counter("requests_total", "Requests that ended", "finish_reason")
        self._errors = counter("errors_total", "Replies that were errors", "status")
        self._first_token = histogram("time_to_first_token_seconds", "Queueing included")
        self._per_token = histogram("time_per_token_seconds", "A request's mean step")

    def count_end(self, completion: Completion) -> None:
        self._ends.labels(completion.finish_reason).inc()
        if tokens := len(completion.token_ids):
            self._prompt_tokens.inc(completion.prompt_tokens)
            self._cached_tokens.inc(completion.cached_tokens)
            self._generated_tokens.inc(tokens)
            self._drafted_tokens.inc(completion.drafted_tokens)
            self._speculated_tokens.inc(completion.speculated_tokens)
            self._first_token.observe(completion.time_to_first_token)
        if tokens > 1:
            decoding = completion.total_time - completion.time_to_first_token
            self._per_token.observe(decoding / (tokens - 1))

    def count_dropped(self, count: int) -> None:
        """Requests whose client left before they had started."""
        self._ends.labels("cancelled").inc(count)

    def count_error(self, status: int) -> None:
        self._errors.labels(status).inc()

    def text(self, in_flight: int) -> bytes:
        running = used = 0
        with suppress(Error):  # an engine that has failed runs nothing
            stats = self._engine.stats()
            running, used = stats.running, stats.kv_cache_tokens_used
        self._running.set(running)
        self._waiting.set(max(in_flight - running, 0))
        self._cache_used.set(used)
        return generate_latest(self._registry)
