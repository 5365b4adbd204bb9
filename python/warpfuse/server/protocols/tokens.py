"""The routes that only tokenise. /tokenize and /detokenize take vLLM's names and llama.cpp's."""

from typing import Annotated, ClassVar

from pydantic import Field, model_validator

from warpfuse.engine import InferenceEngine
from warpfuse.server import limits
from warpfuse.server.encoding import spelling_of
from warpfuse.server.errors import ApiError
from warpfuse.server.protocols.chat_request import ChatRequest, Message
from warpfuse.server.protocols.messages_request import MessagesRequest
from warpfuse.server.protocols.unsupported import UNSUPPORTED_FIELDS
from warpfuse.server.settings import ServerSettings
from warpfuse.server.validation import Items, Json, Model, refuse


class TokenizeRequest(ChatRequest):
    messages: Items[Message] = Field([])
    prompt: str | None = None
    content: str | None = None
    add_special_tokens: bool | None = None
    add_special: bool = False
    return_token_strs: bool = False

    unsupported: ClassVar = UNSUPPORTED_FIELDS | {"parse_special": True, "with_pieces": False}

    @model_validator(mode="after")
    def _check_text(self) -> "TokenizeRequest":
        if (self.prompt is not None) + (self.content is not None) + bool(self.messages) != 1:
            refuse("needs one of prompt, content and messages")
        if self.messages and self.add_special_tokens:
            refuse("is not supported with messages, whose template adds them", "add_special_tokens")
        return self

    def token_ids(self, engine: InferenceEngine) -> list[int]:
        if self.messages:
            return self.render(engine, only_counted=True).token_ids
        text = self.prompt or self.content or ""
        adds = self.add_special_tokens
        if adds is None:  # each of the two servers has its own default
            adds = self.add_special or self.prompt is not None
        limits.check_text(text, engine, only_counted=True)
        return engine.tokenize(text, add_special_tokens=adds)


class DetokenizeRequest(Model):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


def count(request: MessagesRequest, engine: InferenceEngine, _: ServerSettings) -> Json:
    return {"input_tokens": len(request.render(engine, only_counted=True).token_ids)}


def tokenize(request: TokenizeRequest, engine: InferenceEngine, _: ServerSettings) -> Json:
    ids = request.token_ids(engine)
    reply: Json = {"count": len(ids), "max_model_len": engine.info.max_context, "tokens": ids}
    if request.return_token_strs:
        reply["token_strs"] = [spelling_of(engine.token_bytes(token)) for token in ids]
    return reply


def detokenize(request: DetokenizeRequest, engine: InferenceEngine, _: ServerSettings) -> Json:
    if len(request.tokens) > (most := limits.most_counted(engine)):
        raise ApiError(f"tokens has {len(request.tokens)} items, and the limit is {most}")
    text = engine.detokenize(request.tokens, skip_special_tokens=False)
    return {"prompt": text, "content": text}
