"""What an operator decides."""

from dataclasses import dataclass, field

from warpfuse._arguments import as_int, as_text


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model_name: str  # what clients must ask for
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 4 << 20
    max_choices: int = 64  # of one request: `n` times its prompts
    max_queue: int = 256  # choices that may wait beyond the engine's max_batch
    # Of a chat reply whose request sets no limit. A request reserves the cache for all of them.
    default_max_tokens: int = 1024

    def __post_init__(self) -> None:
        as_text("model_name", self.model_name)
        if self.api_key is not None and not as_text("api_key", self.api_key).strip():
            raise ValueError("api_key is empty; give a secret, or leave it unset to need none")
        for name in ("max_body_bytes", "max_choices", "max_queue", "default_max_tokens"):
            least = 0 if name == "max_queue" else 1
            if (value := as_int(name, getattr(self, name))) < least:
                raise ValueError(f"{name} must be {least} or more, but is {value}")
