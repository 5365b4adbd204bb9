"""How replies are spelled: JSON, server-sent events, ids and tokens."""

import json
import uuid

from pydantic_core import to_json

from warpfuse.results import ToolCall


def encode(value: object) -> bytes:
    # In ASCII, since some clients end an event's line at U+0085 or U+2028.
    return to_json(value, ensure_ascii=True, inf_nan_mode="null")


def data_event(value: object) -> bytes:
    return b"data: %b\n\n" % encode(value)


def named_event(name: str, /, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def spelling_of(token: bytes) -> str:
    r"""Its text, or OpenAI's `bytes:\xe2\x80` if it is not whole characters."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
