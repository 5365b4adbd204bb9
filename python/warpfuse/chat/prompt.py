"""From a caller's conversation to the text of its prompt."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from warpfuse._arguments import as_text, wrong_type
from warpfuse.chat.files import TemplateFiles
from warpfuse.chat.guard import Guard, Ranges, Variables
from warpfuse.chat.template import ChatTemplate

_NOT_VARIABLES = ("messages", "tools", "chat_template", "continue_final_message")


class ChatPrompts:
    def __init__(self, files: TemplateFiles, added_tokens: Mapping[str, bool]) -> None:
        """`added_tokens` says of each whether it is special."""
        self._files = files
        self._added_tokens = added_tokens
        self._templates: dict[str, tuple[ChatTemplate, Guard]] = {}

    def render(
        self, messages: object, tools: object, template_kwargs: object, check: Callable[[str], None]
    ) -> tuple[str, Ranges]:
        """The text, and the ranges of its bytes in which no added token may be matched."""
        variables = _as_variables(messages, tools, template_kwargs)
        template, guard = self._template(self._files.source(with_tools=tools is not None))
        if tools and not template.shows_tools:
            warnings.warn(
                "this model's chat template does not show it the tools; describe them in a message",
                RuntimeWarning,
                stacklevel=1,
            )
        now = datetime.now()
        return guard.render(
            variables,
            lambda given: as_text("the rendered template", template.render(given, now)),
            check,
        )

    def _template(self, source: str) -> tuple[ChatTemplate, Guard]:
        if source not in self._templates:
            template = ChatTemplate(self._files, source)
            self._templates[source] = template, Guard(self._added_tokens, template.own_text)
        return self._templates[source]


def _as_variables(messages: object, tools: object, template_kwargs: object) -> Variables:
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
        variables = {name: _as_plain(name, value) for name, value in given.items()}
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


def _as_plain(name: str, value: object) -> Any:
    """A copy in plain types, so that a template reaches no method of the caller's objects."""
    if isinstance(value, str):
        return str.__str__(as_text(name, value))
    if isinstance(value, Mapping):
        return {_as_plain(name, key): _as_plain(name, item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return [_as_plain(name, item) for item in value]
    if value is None or type(value) in (bool, int, float):
        return value
    wrong_type(f"each value in {name}", "text, a number, None, a list or a mapping", value)
