"""Renders a conversation, and finds where its own text spells special tokens.

A template may trim, cut and join the messages in any way. So it is rendered twice: as it is, and
with the first character of each such spelling blotted out. Where the two differ, the text came
from the caller, and must not become a special token. A template that deletes text could still make
one of what is left, which a third rendering shows, with all such first characters blotted out.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from warpfuse._arguments import as_text, wrong_type
from warpfuse.chat.files import TemplateFiles
from warpfuse.chat.template import ChatTemplate

_BLOTS = "_-"  # two, so that one differs from any character
_NOT_VARIABLES = ("messages", "tools", "chat_template", "continue_final_message")


class ChatPrompts:
    def __init__(self, files: TemplateFiles, added_tokens: Mapping[str, bool]) -> None:
        self._template = ChatTemplate(files)
        self._special = [token for token, is_special in added_tokens.items() if is_special]
        self._initials = {token[0] for token in self._special}
        self._starts = {
            token[:size]
            for token in self._special
            if not token[0].isalnum()
            for size in range(1, len(token))
        }
        self._start_sizes = sorted({len(start) for start in self._starts})

    def render(
        self, messages: object, tools: object, template_kwargs: object
    ) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the ranges of its bytes in which no special token may be matched."""
        variables = _as_variables(messages, tools, template_kwargs)
        now = datetime.now()
        text = as_text("the rendered template", self._template.render(variables, now))

        def rendered_with(change: Callable[[str], str]) -> str:
            changed = {name: _map_text(name, value, change) for name, value in variables.items()}
            return text if changed == variables else self._template.render(changed, now)

        blotted, wiped = rendered_with(self._blot), rendered_with(self._wipe)
        if blotted != wiped and any(blotted.count(x) > wiped.count(x) for x in self._special):
            _refuse()
        return text, [] if blotted == text else _differences(text, blotted)

    def _wipe(self, text: str) -> str:
        text = self._blot(text)
        for initial in self._initials & self._starts:
            text = text.replace(initial, _blotted(initial))
        return text

    def _blot(self, text: str) -> str:
        if not any(initial in text for initial in self._initials):
            return text
        for token in self._special:
            while token in text:
                text = text.replace(token, _blotted(token))
        # The next piece of text could complete a token that this one starts.
        end = len(text.rstrip())
        for start in (end - size for size in self._start_sizes if size <= end):
            if text[start:end] in self._starts:
                text = text[:start] + _blotted(text[start:])
        return text


def _blotted(text: str) -> str:
    return _BLOTS[text[0] == _BLOTS[0]] + text[1:]


def _refuse() -> NoReturn:
    raise ValueError(
        "a message spells a special token that the model's chat template acts on, so it cannot be "
        "kept as text; remove it"
    )


def _differences(text: str, blotted: str) -> list[tuple[int, int]]:
    places = [place for place, (a, b) in enumerate(zip(text, blotted, strict=False)) if a != b]
    if len(text) != len(blotted) or any(blotted[place] not in _BLOTS for place in places):
        _refuse()
    ranges = []
    offset = previous = 0
    for place in places:
        offset += len(text[previous:place].encode())
        ranges.append((offset, offset + len(text[place].encode())))
        previous = place
    return ranges


def _as_variables(messages: object, tools: object, template_kwargs: object) -> dict[str, Any]:
    if not _is_list_of_mappings(messages):
        wrong_type("messages", 'a list like [{"role": "user", "content": "Hello"}]', messages)
    if tools is not None and not _is_list_of_mappings(tools):
        wrong_type("tools", "a list of JSON descriptions of functions", tools)
    extra = {} if template_kwargs is None else template_kwargs
    if not isinstance(extra, Mapping):
        wrong_type("template_kwargs", "a mapping", extra)
    for name in _NOT_VARIABLES:
        if name in extra:
            raise ValueError(f"template_kwargs cannot set {name}; leave it out")

    given = {**extra, "messages": messages, "tools": tools}
    try:
        variables = {name: _map_text(name, value, str) for name, value in given.items()}
    except RecursionError:
        raise ValueError("the conversation is nested too deeply, or holds itself") from None
    if not variables["messages"]:
        raise ValueError("messages is empty; give at least one")
    for index, message in enumerate(variables["messages"]):
        as_text(f'messages[{index}]["role"]', message.get("role"))
        if "content" not in message and "tool_calls" not in message:
            raise ValueError(f'messages[{index}] has no "content"')
    return variables


def _is_list_of_mappings(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)


def _map_text(name: str, value: object, change: Callable[[str], str]) -> Any:
    """A copy in plain types, so that a template reaches no method of the caller's objects."""
    if isinstance(value, str):
        return change(as_text(name, value))
    if isinstance(value, Mapping):
        return {
            _map_text(name, key, change): _map_text(name, item, change)
            for key, item in value.items()
        }
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return [_map_text(name, item, change) for item in value]
    if value is None or type(value) in (bool, int, float):
        return value
    wrong_type(f"each value in {name}", "text, a number, None, a list or a mapping", value)
