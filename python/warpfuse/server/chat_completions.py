"""/v1/chat/completions."""

import json
import uuid

from pydantic import model_validator

from warpfuse.engine import InferenceEngine
from warpfuse.results import Completion, Event, ToolCall
from warpfuse.server import limits
from warpfuse.server.call import Call
from warpfuse.server.conversation import Conversation
from warpfuse.server.sampling import GenerationRequest
from warpfuse.server.settings import ServerSettings
from warpfuse.server.tokens import spelling_of
from warpfuse.server.validation import Json, refuse


class ChatRequest(GenerationRequest, Conversation):
    """Another protocol needs only to translate its requests to this."""

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @model_validator(mode="after")
    def _check_logprobs(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            refuse("needs logprobs to be true", field="top_logprobs")
        return self

    def sampling_options(self) -> Json:
        options = super().sampling_options()
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if schema := self.call_schema():
            options |= {"json_schema": json.dumps(schema, allow_nan=False), "regex": None}
        return options


class ChatCall(Call):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, request: ChatRequest, engine: InferenceEngine, settings: ServerSettings
    ) -> None:
        super().__init__(request, engine, settings)
        limits.check_text("\n".join(request.shown_texts()), engine, split_special_tokens=True)
        self.tools = request.shown_tools()
        messages = [message.for_template() for message in request.messages]
        given = messages, self.tools, request.chat_template_kwargs
        limits.check_values(*given)
        prompt = engine._chat_prompt(*given, check=lambda text: limits.check_text(text, engine))
        self.prompts = [prompt]
        if self.options["max_tokens"] is None:
            self.options["max_tokens"] = min(
                limits.default_max_tokens(self.options, settings), self._room(len(prompt))
            )
        limits.check_logprobs(self.prompts, self.options, engine, settings)
        self._scores = request.logprobs
        self._most_calls = None if request.parallel_tool_calls else 1
        self._calls_sent: dict[int, int] = {}  # by each choice that has sent a chunk

    def whole_choice(self, index: int, completion: Completion) -> Json:
        message: Json = {"role": "assistant", "content": completion.text, "refusal": None}
        if calls := completion.tool_calls[: self._most_calls]:
            message["content"] = completion.text or None
            message["tool_calls"] = [_show_call(call) for call in calls]
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(completion),
            "finish_reason": completion.finish_reason,
        }

    def chunk_choice(self, index: int, event: Event) -> Json | None:
        delta = self._opening(index)
        if event.text:
            delta["content"] = event.text
        for call in event.tool_calls:
            if (sent := self._calls_sent[index]) != self._most_calls:
                delta.setdefault("tool_calls", []).append({"index": sent, **_show_call(call)})
                self._calls_sent[index] += 1
        if not delta and not self._scores:
            return None
        logprobs = self._logprobs(event)
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}

    def last_choice(self, index: int, completion: Completion) -> Json:
        return {
            "index": index,
            "delta": self._opening(index),
            "logprobs": None,
            "finish_reason": completion.finish_reason,
        }

    def _room(self, prompt_tokens: int) -> int:
        """The engine stops at the context's end by itself, but refuses to outgrow the cache."""
        info = self.engine.info
        if info.kv_cache_tokens >= info.max_context:
            return info.max_context
        return max(info.kv_cache_tokens - prompt_tokens, 1)

    def _opening(self, index: int) -> Json:
        if index in self._calls_sent:
            return {}
        self._calls_sent[index] = 0
        return {"role": "assistant", "content": ""}

    def _logprobs(self, part: Event | Completion) -> Json | None:
        if not self._scores:
            return None
        content = (  # lazy, as a reply's choices are
            {**self._entry(token, logprob), "top_logprobs": [self._entry(*x) for x in top.items()]}
            for token, logprob, top in zip(
                part.token_ids, part.logprobs, part.top_logprobs, strict=True
            )
            if self.options["ignore_eos"] or token not in self.engine.info.eos_token_ids
        )
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        spelled = self.token_bytes(token)
        return {"token": spelling_of(spelled), "logprob": logprob, "bytes": list(spelled)}


def _show_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
