"""The reply of Anthropic's /v1/messages."""

import json
from collections.abc import Sequence

from warpfuse.results import Completion
from warpfuse.server.encoding import named_event, new_id
from warpfuse.server.errors import ApiError
from warpfuse.server.protocols.blocks import Block, BlocksCall, blocks_of
from warpfuse.server.validation import Json

# Nothing checks it, but clients send back only the thinking that has one.
_SIGNATURE = "unsigned"

# By kind of block: the type of its deltas, and the field with their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use"}


class MessagesCall(BlocksCall):
    def whole(self, completions: Sequence[Completion]) -> Json:
        [completion] = completions
        content = [_content(block) for block in blocks_of(completion)]
        return self._message(content, _usage(completion)) | _stop(completion)

    def opening(self) -> bytes:
        usage = {"input_tokens": len(self.prompt.token_ids), "output_tokens": 0}
        return named_event("message_start", message=self._message([], usage))

    def ping(self) -> bytes:
        return named_event("ping")

    def start_block(self, block: Block) -> bytes:
        return named_event("content_block_start", index=self.index, content_block=_content(block))

    def extend_block(self, block: Block, piece: str) -> bytes:
        return self._delta(*_DELTAS[block.kind], piece)

    def end_block(self, block: Block) -> bytes:
        stop = named_event("content_block_stop", index=self.index)
        if block.kind == "reasoning":
            return self._delta("signature_delta", "signature", _SIGNATURE) + stop
        return stop

    def closing(self, completions: Sequence[Completion]) -> bytes:
        [completion] = completions
        delta = named_event("message_delta", delta=_stop(completion), usage=_usage(completion))
        return delta + named_event("message_stop")

    def failing(self, error: ApiError) -> bytes:
        return named_event("error", error=error.for_anthropic())

    def _delta(self, kind: str, field: str, text: str) -> bytes:
        delta = {"type": kind, field: text}
        return named_event("content_block_delta", index=self.index, delta=delta)

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.settings.model_name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        signature = _SIGNATURE if block.pieces else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    arguments = json.loads(block.text or "{}")
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _stop(completion: Completion) -> Json:
    if completion.finish_reason == "stop" and completion.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": completion.stop_string}
    reason = _STOP_REASONS.get(completion.finish_reason, "max_tokens")
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(completion: Completion) -> Json:
    """Here the input's tokens are those that the cache did not hold."""
    return {
        "input_tokens": completion.prompt_tokens - completion.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": completion.cached_tokens,
        "output_tokens": len(completion.token_ids),
        "output_tokens_details": {"thinking_tokens": completion.reasoning_tokens},
    }
