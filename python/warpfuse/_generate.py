"""The engine's calls that continue a plain prompt."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

from warpfuse._arguments import as_bool, as_prompt, as_prompts
from warpfuse._requests import Requests
from warpfuse.async_stream import AsyncStream
from warpfuse.results import Completion
from warpfuse.sampling import SamplingKeywords, SamplingParams, merge_params
from warpfuse.stream import Stream

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack

    from warpfuse.sampling import Params

    TokenIds = Sequence[int] | NDArray[np.integer[Any]]
    Prompt = str | TokenIds
    Prompts = Sequence[Prompt]

    class ListKeywords(SamplingKeywords, total=False):
        params: Params
        progress: bool


class GenerateCalls(Requests):
    _has_hinted = False

    @overload
    def generate(  # type: ignore[overload-overlap]  # a str is also a sequence of str
        self, prompt: Prompt, *, n: None = None, **options: Unpack[ListKeywords]
    ) -> str: ...
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, n: int, **options: Unpack[ListKeywords]
    ) -> list[str]: ...
    @overload
    def generate(
        self, prompt: Prompts, *, n: None = None, **options: Unpack[ListKeywords]
    ) -> list[str]: ...
    @overload
    def generate(
        self, prompt: Prompts, *, n: int, **options: Unpack[ListKeywords]
    ) -> list[list[str]]: ...
    def generate(
        self,
        prompt: Prompt | Prompts,
        *,
        params: Params = None,
        progress: bool = True,
        **sampling: Any,
    ) -> Any:
        """The text that continues a prompt. A list of prompts runs as a batch and gives a list.

        A prompt is a str or a sequence of token ids. `sampling` takes the fields of
        SamplingParams, and overrides `params`, which is one SamplingParams or one per prompt.
        With `n`, each prompt gives a list of that many texts.
        A list that takes over a second draws a bar on a terminal, unless `progress` is False.
        """
        self._hint_at_chat(prompt)
        return _texts(self.complete(prompt, params=params, progress=progress, **sampling))

    @overload
    def complete(  # type: ignore[overload-overlap]  # a str is also a sequence of str
        self, prompt: Prompt, *, n: None = None, **options: Unpack[ListKeywords]
    ) -> Completion: ...
    @overload
    def complete(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, n: int, **options: Unpack[ListKeywords]
    ) -> list[Completion]: ...
    @overload
    def complete(
        self, prompt: Prompts, *, n: None = None, **options: Unpack[ListKeywords]
    ) -> list[Completion]: ...
    @overload
    def complete(
        self, prompt: Prompts, *, n: int, **options: Unpack[ListKeywords]
    ) -> list[list[Completion]]: ...
    def complete(
        self,
        prompt: Prompt | Prompts,
        *,
        params: Params = None,
        progress: bool = True,
        **sampling: Any,
    ) -> Any:
        """As `generate`, with token ids, log-probabilities, the reason for stopping and timings."""
        prompts, is_list = as_prompts(prompt)
        entries = merge_params(params, sampling, len(prompts))
        results = self._complete(prompts, entries, as_bool("progress", progress) and is_list)
        return results if is_list else results[0]

    def stream(
        self,
        prompt: Prompt,
        *,
        params: SamplingParams | None = None,
        **sampling: Unpack[SamplingKeywords],
    ) -> Stream:
        """Starts one request, whose text can be read as it is generated."""
        return Stream(*self._start_one(as_prompt("prompt", prompt), params, sampling))

    def astream(
        self,
        prompt: Prompt,
        *,
        params: SamplingParams | None = None,
        **sampling: Unpack[SamplingKeywords],
    ) -> AsyncStream:
        """As `stream`, for asyncio: waiting for a token leaves the event loop free."""
        return AsyncStream(*self._start_one(as_prompt("prompt", prompt), params, sampling))

    def _hint_at_chat(self, prompt: object) -> None:
        """Once, and not for a prompt that has been through a template."""
        text = prompt[0] if isinstance(prompt, list | tuple) and prompt else prompt
        if self._has_hinted or not isinstance(text, str) or not self._tokenizer:
            return
        self._has_hinted = True
        added = self._tokenizer.added_tokens()
        if self.has_chat_template and not any(added[token] and token in text for token in added):
            warnings.warn(
                "this is a chat model, and generate only continues its prompt; for an answer, "
                'use chat([{"role": "user", "content": ...}])',
                stacklevel=3,
            )


def _texts(results: Completion | list[Any]) -> str | list[Any]:
    return list(map(_texts, results)) if isinstance(results, list) else results.text
