"""What an engine returns."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A function that the model asks its caller to run."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)  # for the `tool_call_id` of its result


class Delta(NamedTuple):
    """The next piece of a chat's reply.

    A "call" has a tool's name as its text, and the "arguments" that follow join to a JSON object.
    If they never do, a "broken_call" follows them, with all that the model wrote for the call.
    """

    kind: Literal["reasoning", "text", "call", "arguments", "broken_call"]
    text: str
    call_id: str = ""


class TextLogprob(NamedTuple):
    """A token of a chat's `text`."""

    bytes: bytes  # those of the token that are in the text
    logprob: float
    top_logprobs: dict[int, float]


@dataclass(frozen=True, kw_only=True)
class Event:
    """What a request produced since the event before."""

    text: str  # whole characters; empty while a character or a stop string is undecided
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    # Only in a chat, where `text` is the answer alone.
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # those that became whole
    deltas: list[Delta] = field(default_factory=list)  # all of these, in the order written
    text_logprobs: list[TextLogprob] = field(default_factory=list)
    # Only in the first event: as in Completion.
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top_logprobs: list[dict[int, float]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The result of one request. `str()` gives its text."""

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "cancelled", "tool_calls"]
    prompt_tokens: int
    cached_tokens: int  # of the prompt, which the prefix cache held
    logprobs: list[float]  # one per token if the request set `logprobs`, and otherwise empty
    top_logprobs: list[dict[int, float]]  # likewise; token id to log-probability, the best first
    time_to_first_token: float  # seconds from the call
    total_time: float  # seconds from the call to the last token
    drafted_tokens: int = 0  # right or wrong
    speculated_tokens: int = 0  # of the output, which were drafted and needed no step
    prompt_logprobs: list[float] = field(default_factory=list)  # of each token but the first
    prompt_top_logprobs: list[dict[int, float]] = field(default_factory=list)
    # Only in a chat, where `text` is the answer alone.
    reasoning: str = ""
    reasoning_tokens: int = 0
    tool_calls: list[ToolCall] = field(default_factory=list)
    text_logprobs: list[TextLogprob] = field(default_factory=list)  # their bytes join to `text`
    stop_string: str | None = None  # the one that ended the reply

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What an engine loaded, with every default resolved."""

    device: str
    device_description: str
    family: str
    precision: str  # of the layers' weights
    dtype: str  # of the activations
    group_size: int | None  # None for unquantised weights
    bits_per_weight: float  # in the layers, scales included
    weight_bytes: int
    kv_cache_bytes: int
    scratch_bytes: int
    kv_cache_tokens: int
    max_context: int
    max_batch: int
    vocab_size: int
    has_tokenizer: bool  # without one, prompts are token ids and all text is empty
    prefill: str = "exact"  # or "fp8" or "int8", if prompts quantise their activations
    prefill_weight_bytes: int = 0  # of a second copy for prompts; weight_bytes includes it
    eos_token_ids: tuple[int, ...] = ()
    kv_cache_dtype: str = ""  # `dtype`, or "fp8"
    default_temperature: float = 0  # of a request that sets no option; 0 is greedy
    drafter: str = "none"  # or "lookup", "model", "mtp", "dflash" or "dspark"


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    """What an engine was doing between its last two steps."""

    running: int
    waiting: int  # a cancelled request counts until its turn comes
    kv_cache_tokens_used: int  # in the pages that running requests hold
    kv_cache_tokens_allocated: int  # in the pages that have memory
    # Since the load.
    preemptions: int
    drafted_tokens: int
    speculated_tokens: int  # of those, which were right
