"""Jinja as transformers sets it up. It runs in a worker, so it imports nothing of the engine."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2.ext
import jinja2.meta
import jinja2.parser
import jinja2.sandbox
import jinja2.utils
from jinja2.exceptions import SecurityError

from warpfuse.errors import ModelError

_MAX_MESSAGE_CHARACTERS = 1000


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body)


class _Dict:
    """Makes dicts. The class itself would offer its unbound methods, such as `dict.update`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


class _Namespace(jinja2.utils.Namespace):
    """Holds no underscored name, by which it could pose as another kind of object to Python."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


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
_SANDBOX.globals.update(raise_exception=_refuse, dict=_Dict(), namespace=_Namespace)


def outline(source: str) -> tuple[set[str], str]:
    """The variables that a template reads, and all its literal text, joined in order."""
    with _compiling():
        tree = _SANDBOX.parse(source)
        literals = tree.find_all((jinja2.nodes.Const, jinja2.nodes.TemplateData))
        text = "".join(str(value) for node in literals for _, value in node.iter_fields())
        return jinja2.meta.find_undeclared_variables(tree), text


def render(source: str, variables: Mapping[str, Any], now: datetime, max_characters: int) -> str:
    """A ModelError's message is what is to be said of the template, such as "is unsafe"."""
    template = _compile(source)
    try:
        text = template.render({"strftime_now": lambda format: now.strftime(format), **variables})
    except MemoryError:
        raise
    except SecurityError as error:
        raise ModelError(f"is unsafe: {_brief(error)}") from None
    except RecursionError:
        raise ModelError("recurses too deeply") from None
    except Exception as error:
        message = f"the model's chat template refuses these messages: {_brief(error)}"
        raise ValueError(message) from None
    if len(text) > max_characters:
        raise ModelError(f"writes {len(text)} characters, and may write {max_characters}")
    return text


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    with _compiling():
        return _SANDBOX.from_string(source)


@contextmanager
def _compiling() -> Iterator[None]:
    try:
        yield
    except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError) as error:
        raise ModelError(f"cannot be compiled: {_brief(error)}") from None


def _brief(error: Exception) -> str:
    return str(error)[:_MAX_MESSAGE_CHARACTERS]
