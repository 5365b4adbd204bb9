"""Which format a model writes."""

import re
from collections.abc import Collection

from warpfuse.chat.formats.base import THINK, Format, Reasoning
from warpfuse.chat.formats.deepseek import DeepSeek
from warpfuse.chat.formats.gemma4 import Gemma4
from warpfuse.chat.formats.granite import Granite
from warpfuse.chat.formats.harmony import Harmony
from warpfuse.chat.formats.hermes import Hermes
from warpfuse.chat.formats.llama3 import Llama3
from warpfuse.chat.formats.mistral import Mistral, MistralList
from warpfuse.chat.formats.phi4 import Phi4
from warpfuse.chat.formats.qwen_xml import QwenXml

# A format comes before those whose signatures its templates or tokens have too.
FORMATS: tuple[Format, ...] = (
    Harmony(),
    Gemma4(),
    QwenXml(),
    DeepSeek(),
    Mistral(),
    MistralList(),
    Phi4(),
    Granite(),
    Hermes(),
    Llama3(),
)


def choose_format(template: str, added_tokens: Collection[str], takes_tools: bool) -> Format:
    """A fine-tune keeps its base's tokens, so they count only if its template takes tools."""
    for text in (template, "\n".join(added_tokens) if takes_tools else ""):
        for each in FORMATS:
            if re.search(each.signature, text):
                return each
    return Hermes()


def choose_reasoning(format: Format, template: str, added_tokens: Collection[str]) -> Reasoning:
    """Some models, such as Phi-4-mini-reasoning, write `<think>` with no sign of it in either."""
    options = [format.reasoning, THINK, Mistral.reasoning]
    for each in options:
        if each.closing in template or each.opening in template:
            return each
    with_tokens = (each for each in options if each.closing in added_tokens)
    return next(with_tokens, THINK)._replace(is_expected=False)
