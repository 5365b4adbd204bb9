"""`warpfuse chat`: a conversation in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from warpfuse._console import piped_lines, write
from warpfuse.engine import InferenceEngine
from warpfuse.sampling import SamplingParams

_HELP = "/reset forgets the conversation, Ctrl-C stops a reply, and Ctrl-D or /exit leaves."


def converse(engine: InferenceEngine, system: str | None, params: SamplingParams) -> None:
    opening = [] if system is None else [{"role": "system", "content": system}]
    # A missing template or a bad option is reported before anything is typed.
    engine.chat([*opening, {"role": "user", "content": ""}], params=params, max_tokens=0)

    messages = opening
    for line in _typed_lines() if sys.stdin.isatty() else piped_lines():
        if line == "/exit":
            break
        if line == "/reset":
            messages = opening
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _reply(engine, asked, params)}]
            except ValueError as error:
                if not sys.stdin.isatty():
                    raise
                _note(f"warpfuse: {error}\n{_HELP}")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives input() editing and history)
    _note(_HELP)
    while True:
        try:
            yield input("> ")
        except EOFError:
            _note("")
            return
        except KeyboardInterrupt:
            _note("")


def _reply(engine: InferenceEngine, messages: list[dict[str, str]], params: SamplingParams) -> str:
    """Prints the reply as it comes, and gives as much as was printed."""
    shown = ""
    try:
        prompt = engine.chat_prompt(messages)
        room = max(engine.info.kv_cache_tokens - len(prompt), 1)
        limit = room if params.max_tokens is None else params.max_tokens
        with engine.stream(prompt, params=params, max_tokens=limit) as stream:
            for piece in stream:
                shown += piece
                write(piece)
        write("\n")
        if stream.completion.finish_reason == "length":
            _note("(the reply reached --max-tokens or the end of the context)")
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        write("\n")
    return shown


def _note(text: str) -> None:
    print(text, file=sys.stderr)
