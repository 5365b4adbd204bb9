"""The reply of OpenAI's /v1/responses."""

import time
from collections.abc import Sequence
from itertools import count

from warpfuse.engine import InferenceEngine
from warpfuse.results import Completion
from warpfuse.server.encoding import named_event, new_id
from warpfuse.server.errors import ApiError
from warpfuse.server.protocols.blocks import Block, BlocksCall, blocks_of
from warpfuse.server.protocols.responses_request import ResponsesRequest
from warpfuse.server.settings import ServerSettings
from warpfuse.server.validation import Json

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}


class ResponsesCall(BlocksCall):
    def __init__(
        self, request: ResponsesRequest, engine: InferenceEngine, settings: ServerSettings
    ) -> None:
        super().__init__(request, engine, settings)
        self._sequence_numbers = count()
        echoed = request.model_dump(
            include={"parallel_tool_calls", "tool_choice", "reasoning", "text", "metadata"},
            exclude_none=True,
            by_alias=True,
        )
        self._heading = echoed | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": settings.model_name,
            "instructions": request.instructions,
            "tools": [tool.model_dump() for tool in request.functions()],
            "max_output_tokens": request.max_output_tokens,
            "temperature": self.options["temperature"],
            "top_p": request.top_p,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def whole(self, completions: Sequence[Completion]) -> Json:
        [completion] = completions
        return self._ended(blocks_of(completion), completion)

    def opening(self) -> bytes:
        return self._event("response.created", response=self._response("in_progress")) + self.ping()

    def ping(self) -> bytes:
        if self.blocks:
            return b""
        return self._event("response.in_progress", response=self._response("in_progress"))

    def start_block(self, block: Block) -> bytes:
        item = _item(block) | {"status": "in_progress"}
        events = self._event("response.output_item.added", output_index=self.index, item=item)
        if block.kind != "call":
            events += self._in_block("response.content_part.added", block, part=_part(block))
        return events

    def extend_block(self, block: Block, piece: str) -> bytes:
        if block.kind == "call":
            return self._in_block("response.function_call_arguments.delta", block, delta=piece)
        if block.kind == "reasoning":
            return self._in_block("response.reasoning_text.delta", block, delta=piece)
        return self._in_block("response.output_text.delta", block, delta=piece, logprobs=[])

    def end_block(self, block: Block) -> bytes:
        text = block.text
        if block.kind == "call":
            name = "response.function_call_arguments.done"
            events = self._in_block(name, block, name=block.name, arguments=text)
        elif block.kind == "reasoning":
            events = self._in_block("response.reasoning_text.done", block, text=text)
        else:
            events = self._in_block("response.output_text.done", block, text=text, logprobs=[])
        if block.kind != "call":
            events += self._in_block("response.content_part.done", block, part=_part(block))
        item = _item(block)
        return events + self._event("response.output_item.done", output_index=self.index, item=item)

    def closing(self, completions: Sequence[Completion]) -> bytes:
        [completion] = completions
        kept = [block for block in self.blocks if block.is_whole or block.kind != "call"]
        response = self._ended(kept, completion)
        return self._event(f"response.{response['status']}", response=response)

    def failing(self, error: ApiError) -> bytes:
        """OpenAI's client raises at the first event, and Codex reads the second."""
        cause = error.for_openai()
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        first = self._event("error", code=code, message=str(error), param=error.param, error=cause)
        return first + self._event("response.failed", response=response)

    def _response(self, status: str, blocks: Sequence[Block] = ()) -> Json:
        return {**self._heading, "status": status, "output": list(map(_item, blocks))}

    def _ended(self, blocks: Sequence[Block], completion: Completion) -> Json:
        usage = {"usage": _usage(completion)}
        if completion.finish_reason in ("stop", "tool_calls"):
            return self._response("completed", blocks) | usage
        reason = {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._response("incomplete", blocks) | usage | reason

    def _event(self, kind: str, /, **fields: object) -> bytes:
        return named_event(kind, sequence_number=next(self._sequence_numbers), **fields)

    def _in_block(self, kind: str, block: Block, /, **fields: object) -> bytes:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=_id_of(block), output_index=self.index, **fields)


def _id_of(block: Block) -> str:
    return _ID_PREFIXES[block.kind] + block.id


def _item(block: Block) -> Json:
    item = {"id": _id_of(block), "status": "completed" if block.is_whole else "incomplete"}
    if block.kind == "call":
        call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
        return {"type": "function_call", **item, **call}
    content = [_part(block)] if block.pieces else []
    if block.kind == "reasoning":
        return {"type": "reasoning", **item, "summary": [], "content": content}
    return {"type": "message", **item, "role": "assistant", "content": content}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(completion: Completion) -> Json:
    generated = len(completion.token_ids)
    return {
        "input_tokens": completion.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": completion.cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": generated,
        "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
        "total_tokens": completion.prompt_tokens + generated,
    }
