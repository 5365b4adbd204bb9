"""The reply of /v1/chat/completions."""

from warpfuse.engine import InferenceEngine
from warpfuse.results import Completion, Event
from warpfuse.server.encoding import arguments_text, spelling_of
from warpfuse.server.protocols.chat_request import ChatRequest
from warpfuse.server.protocols.choices import ChoicesCall
from warpfuse.server.settings import ServerSettings
from warpfuse.server.validation import Json


class ChatCall(ChoicesCall):
    """Reasoning goes under two names, since SGLang's clients read one and vLLM's the other."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, request: ChatRequest, engine: InferenceEngine, settings: ServerSettings
    ) -> None:
        super().__init__(request, engine, settings)
        self.take_conversation(request)
        self._scores = request.logprobs
        self._latest_call: dict[int, int] = {}  # its index, in each choice that has sent a chunk

    def whole_choice(self, index: int, completion: Completion) -> Json:
        message: Json = {"role": "assistant", "content": completion.text, "refusal": None}
        message["reasoning_content"] = message["reasoning"] = completion.reasoning or None
        if calls := completion.tool_calls:
            message["content"] = completion.text or None
            message["tool_calls"] = [_call(x.id, x.name, arguments_text(x)) for x in calls]
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(completion),
            "finish_reason": completion.finish_reason,
        }

    def opening(self) -> bytes:
        """OpenAI's client needs several choices to first appear in their order."""
        if self.n == 1:
            return b""
        starts = ({"index": index, "delta": self._opening(index)} for index in range(self.n))
        return b"".join(
            self._chunk([x | {"logprobs": None, "finish_reason": None}]) for x in starts
        )

    def chunk_choice(self, index: int, event: Event) -> Json | None:
        delta = self._opening(index)
        if event.reasoning:
            delta["reasoning_content"] = delta["reasoning"] = event.reasoning
        if event.text:
            delta["content"] = event.text
        for each in event.deltas:
            if each.kind == "call":
                self._latest_call[index] += 1
                call = {"index": self._latest_call[index], **_call(each.call_id, each.text, "")}
                delta.setdefault("tool_calls", []).append(call)
            elif each.kind == "arguments":
                more = {"index": self._latest_call[index], "function": {"arguments": ""}}
                delta.setdefault("tool_calls", [more])[-1]["function"]["arguments"] += each.text
        if not delta and not event.text_logprobs:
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

    def _opening(self, index: int) -> Json:
        if index in self._latest_call:
            return {}
        self._latest_call[index] = -1
        return {"role": "assistant", "content": ""}

    def _logprobs(self, part: Event | Completion) -> Json | None:
        if not self._scores:
            return None
        content = (  # lazy, as a reply's choices are
            {**_entry(each.bytes, each.logprob), "top_logprobs": self._entries(each.top_logprobs)}
            for each in part.text_logprobs
        )
        return {"content": content, "refusal": None}

    def _entries(self, top: dict[int, float]) -> list[Json]:
        return [_entry(self.token_bytes(token), logprob) for token, logprob in top.items()]


def _entry(spelling: bytes, logprob: float) -> Json:
    return {"token": spelling_of(spelling), "logprob": logprob, "bytes": list(spelling)}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
