"""Counts what the server does, in Prometheus's text format. Only the event loop touches it."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate

from warpfuse.engine import InferenceEngine
from warpfuse.results import Completion

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# 1, 2.5 and 5 in each decade, from 0.1 ms to 50 s.
_BOUNDS = [float(f"{digits}e{power}") for power in range(-4, 2) for digits in (1, 2.5, 5)]

# By what follows the metric's name.
_Samples = dict[str, float]


class _Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS) + 1)
        self._sum = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(_BOUNDS, seconds)] += 1
        self._sum += seconds

    def samples(self) -> _Samples:
        buckets = zip([*_BOUNDS, "+Inf"], accumulate(self._counts), strict=True)
        return {
            **{f'_bucket{{le="{bound}"}}': count for bound, count in buckets},
            "_sum": self._sum,
            "_count": sum(self._counts),
        }


class Metrics:
    """A "request" here is one choice."""

    def __init__(self, engine: InferenceEngine) -> None:
        self.in_flight = 0
        self._engine = engine
        self._first_token = _Histogram()
        self._per_token = _Histogram()
        self._ends: Counter[str] = Counter()
        self._errors: Counter[int] = Counter()
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0

    def count_end(self, completion: Completion) -> None:
        self._ends[completion.finish_reason] += 1
        if tokens := len(completion.token_ids):
            self._prompt_tokens += completion.prompt_tokens
            self._cached_tokens += completion.cached_tokens
            self._generated_tokens += tokens
            self._first_token.add(completion.time_to_first_token)
        if tokens > 1:
            decoding = completion.total_time - completion.time_to_first_token
            self._per_token.add(decoding / (tokens - 1))

    def count_dropped(self, count: int) -> None:
        """Requests whose client left before they had started."""
        self._ends.update(["cancelled"] * count)

    def count_error(self, status: int) -> None:
        self._errors[status] += 1

    def text(self) -> str:
        stats = self._engine.stats()
        gauges = {
            "requests_running": ("Requests in the batch", stats.running),
            "requests_waiting": ("Requests in the queue", max(self.in_flight - stats.running, 0)),
            "kv_cache_tokens": ("The size of the KV cache", self._engine.info.kv_cache_tokens),
            "kv_cache_tokens_used": ("What running requests hold", stats.kv_cache_tokens_used),
        }
        totals = {
            "prompt_tokens_total": ("Tokens of prompts", self._prompt_tokens),
            "cached_tokens_total": ("Those that the prefix cache held", self._cached_tokens),
            "generated_tokens_total": ("Tokens of replies", self._generated_tokens),
        }
        ends: _Samples = {f'{{finish_reason="{k}"}}': count for k, count in self._ends.items()}
        errors: _Samples = {f'{{status="{k}"}}': count for k, count in self._errors.items()}
        first, later = self._first_token.samples(), self._per_token.samples()
        return "".join(
            [
                *(_family(name, "gauge", text, {"": x}) for name, (text, x) in gauges.items()),
                *(_family(name, "counter", text, {"": x}) for name, (text, x) in totals.items()),
                _family("requests_total", "counter", "Requests that ended", ends),
                _family("errors_total", "counter", "Replies that were errors", errors),
                _family("time_to_first_token_seconds", "histogram", "Queueing included", first),
                _family("time_per_token_seconds", "histogram", "A request's mean step", later),
            ]
        )


def _family(name: str, kind: str, text: str, samples: _Samples) -> str:
    lines = [f"# HELP warpfuse_{name} {text}", f"# TYPE warpfuse_{name} {kind}"]
    lines += [f"warpfuse_{name}{suffix} {value}" for suffix, value in samples.items()]
    return "\n".join(lines) + "\n"
