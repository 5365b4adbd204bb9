"""What Responses and Messages share: a reply is a list of blocks of reasoning, text or one call."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from warpfuse.engine import InferenceEngine
from warpfuse.results import Completion, Event
from warpfuse.server.encoding import arguments_text, new_id
from warpfuse.server.protocols.call import Call
from warpfuse.server.protocols.conversation import ConversationRequest
from warpfuse.server.settings import ServerSettings


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    name: str = ""
    call_id: str = ""
    is_whole: bool = True  # a call that is cut short or malformed is not, and follows as text
    id: str = field(default_factory=lambda: new_id(""))

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def blocks_of(completion: Completion) -> list[Block]:
    texts = Block("reasoning", [completion.reasoning]), Block("text", [completion.text])
    calls = [Block("call", [arguments_text(x)], x.name, x.id) for x in completion.tool_calls]
    blocks = [block for block in texts if block.text] + calls
    _mark_cut(blocks, completion)
    return blocks


def _mark_cut(blocks: list[Block], completion: Completion) -> None:
    if completion.finish_reason == "length" and blocks and blocks[-1].kind != "call":
        blocks[-1].is_whole = False


class BlocksCall(Call):
    """It has one choice, and streams one block at a time, which is the last of `blocks`."""

    def __init__(
        self, request: ConversationRequest, engine: InferenceEngine, settings: ServerSettings
    ) -> None:
        super().__init__(request, engine, settings)
        self.prompt = self.take_conversation(request)
        self.blocks: list[Block] = []

    @abstractmethod
    def start_block(self, block: Block) -> bytes: ...

    @abstractmethod
    def extend_block(self, block: Block, piece: str) -> bytes: ...

    @abstractmethod
    def end_block(self, block: Block) -> bytes: ...

    @property
    def index(self) -> int:
        return len(self.blocks) - 1

    def show(self, index: int, event: Event) -> bytes:
        events = b""
        for delta in event.deltas:
            if delta.kind == "call":
                events += self._start(Block("call", name=delta.text, call_id=delta.call_id))
                continue
            if delta.kind == "broken_call":
                self.blocks[-1].is_whole = False
                events += self._start(Block("text"))
            elif delta.kind != "arguments" and not self._is_in(delta.kind):
                events += self._start(Block(delta.kind))
            self.blocks[-1].pieces.append(delta.text)
            events += self.extend_block(self.blocks[-1], delta.text)
        return events

    def show_end(self, index: int, completion: Completion) -> bytes:
        _mark_cut(self.blocks, completion)
        return self._end()

    def _is_in(self, kind: str) -> bool:
        return bool(self.blocks) and self.blocks[-1].kind == kind

    def _start(self, block: Block) -> bytes:
        ending = self._end()
        self.blocks.append(block)
        return ending + self.start_block(block)

    def _end(self) -> bytes:
        return self.end_block(self.blocks[-1]) if self.blocks else b""
