"""A checkpoint's chat template, rendered as transformers renders it, in Jinja's sandbox."""

import json
import warnings
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
import jinja2.meta
import jinja2.parser
import jinja2.sandbox

from warpfuse.chat.files import TemplateFiles
from warpfuse.errors import ModelError


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own, it keeps the order of keys and escapes no HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(reason: object) -> NoReturn:
    raise ValueError(reason)


_SANDBOX = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals["raise_exception"] = _refuse


class ChatTemplate:
    def __init__(self, files: TemplateFiles) -> None:
        if files.fault:
            raise ModelError(files.fault)
        self._folder = files.folder
        self._sources = files.sources
        self._tokens = files.named_tokens
        self._compiled: dict[str, tuple[jinja2.Template, set[str]]] = {}

    def render(self, variables: Mapping[str, Any], now: datetime) -> str:
        """`variables` has at least `messages` and `tools`, and only plain data."""
        wants_tools = variables["tools"] is not None and "tool_use" in self._sources
        template, names = self._compile("tool_use" if wants_tools else "default")
        if variables["tools"] and "tools" not in names:
            warnings.warn(
                "this model's chat template does not show it the tools; describe them in a message",
                RuntimeWarning,
                stacklevel=1,
            )
        defaults = {
            "add_generation_prompt": True,
            "documents": None,
            "strftime_now": lambda form: now.strftime(form),
        }
        try:
            return template.render({**self._tokens, **defaults, **variables})
        except jinja2.exceptions.SecurityError as error:
            raise ModelError(f"the chat template of {self._folder} is unsafe: {error}") from None
        except Exception as error:
            raise ValueError(f"the model's chat template refuses these messages: {error}") from None

    def _compile(self, name: str) -> tuple[jinja2.Template, set[str]]:
        """Also gives the variables that it reads."""
        if name not in self._sources:
            raise ModelError(
                f"{self._folder} has no {'default ' * bool(self._sources)}chat template, so it is "
                "probably no chat model; give it plain text with generate (`warpfuse generate`, "
                "or /v1/completions), or put a chat_template.jinja beside its config.json"
            )
        if name not in self._compiled:
            try:
                tree = _SANDBOX.parse(self._sources[name])
                names = jinja2.meta.find_undeclared_variables(tree)
                self._compiled[name] = _SANDBOX.from_string(self._sources[name]), names
            except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
                raise ModelError(
                    f"the chat template of {self._folder} cannot be compiled: {error}; "
                    "correct it, or download the model again"
                ) from None
        return self._compiled[name]
