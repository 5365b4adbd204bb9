"""From a conversation to its prompt, and to the rules of the reply that follows that."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from warpfuse import _native
from warpfuse._arguments import as_text
from warpfuse.chat.conversation import Conversation, Json
from warpfuse.chat.files import TemplateFiles
from warpfuse.chat.formats.choice import choose_format, choose_reasoning
from warpfuse.chat.formats.hermes import Hermes
from warpfuse.chat.guard import Guard, Ranges
from warpfuse.chat.markers import Markers, Token
from warpfuse.chat.rewrites import RESULT_TAGS
from warpfuse.chat.rules import ReplyRules, Start
from warpfuse.chat.template import ChatTemplate
from warpfuse.chat.template_fit import TemplateFit

# Follows the text that is to be continued. Its space shows whether the template trims that text.
_CONTINUE_HERE = "WARPFUSE_CONTINUES_HERE "


@dataclass(frozen=True)
class ChatPrompt:
    token_ids: list[int]
    rules: ReplyRules
    stop_tokens: tuple[int, ...]  # that end a reply in this format

    @property
    def is_constrained(self) -> bool:
        return self.rules.constrains_calls


class Prompter:
    """Writes prompts with one template."""

    def __init__(self, files: TemplateFiles, tokenizer: _native.Tokenizer, source: str) -> None:
        added = tokenizer.added_tokens()
        template = self._template = ChatTemplate(files, source)
        takes_tools = template.reads("tools") or template.mentions("tool_calls")
        format = self._format = choose_format(template.own_text, added, takes_tools)
        reasoning = self._reasoning = choose_reasoning(format, template.own_text, added)
        # Such a model seldom stops after a call, so it would be forced into one after another.
        self._is_new_to_calls = not takes_tools and type(format) is Hermes
        self._fit = TemplateFit(template, format)

        def tokens(*texts: str) -> list[Token]:
            found = [text for text in dict.fromkeys(texts) if text in added]
            return [Token(id_of(text, tokenizer), text, added[text]) for text in found]

        around = (reasoning.opening, reasoning.closing)
        self._markers = Markers(tokens(*format.markers, *format.wrappers, *around))
        self._stop_tokens = tuple(token.id for token in tokens(*format.stops))
        # Reasoning markers are guarded even where they are not tokens, so that _start can tell
        # the template's from a user's.
        spelled = [x for x in around if not self._markers.is_token(x)]
        written = "\n".join([template.own_text, *format.markers, *around, *RESULT_TAGS])
        self._guard = Guard(dict.fromkeys(spelled, False) | added, written)

    def prompt(
        self,
        conversation: Conversation,
        check: Callable[[str], None],
        tokenize: Callable[[str, Ranges], list[int]],
    ) -> ChatPrompt:
        """`check` may refuse the rendered text, before the work that grows with it."""
        variables = {"messages": conversation.messages, "tools": conversation.tools}
        effort = conversation.reasoning_effort
        defaults = self._fit.effort_variables(effort) if effort else {}
        now = datetime.now()

        def fill(given: Json) -> str:
            render = self._continued if conversation.continues else self._rendered
            return as_text("the rendered template", render(given, now))

        text, plain = self._guard.render(defaults | conversation.variables | variables, fill, check)
        rules = ReplyRules(
            format=self._format,
            reasoning=self._reasoning,
            markers=self._markers,
            start=self._start(conversation, text, plain),
            tools=conversation.callable_tools,
            must_call=conversation.must_call,
            one_call=conversation.one_call or (conversation.must_call and self._is_new_to_calls),
        )
        return ChatPrompt(tokenize(text, plain), rules, self._stop_tokens)

    def _rendered(self, variables: Json, now: datetime) -> str:
        return self._template.render(self._fit.variables(variables), now)

    def _continued(self, variables: Json, now: datetime) -> str:
        *earlier, last = variables["messages"]
        messages = [*earlier, {**last, "content": last["content"] + _CONTINUE_HERE}]
        changes = {"messages": messages, "add_generation_prompt": False}
        text, found, rest = self._rendered(variables | changes, now).rpartition(_CONTINUE_HERE[:-1])
        if not found:
            raise ValueError("the model's chat template drops the message that is to be continued")
        return text if rest.startswith(" ") else text.rstrip()

    def _start(self, conversation: Conversation, text: str, plain: Ranges) -> Start:
        data = text.encode()
        guarded = {start for start, _ in plain}

        def last(marker: str) -> int:
            """Where the last one starts that is no user's text."""
            place = len(data)
            while (place := data.rfind(marker.encode(), 0, place)) in guarded:
                pass
            return place

        def ends_with(marker: str) -> bool:
            return last(marker) >= 0 and data[last(marker) :].rstrip() == marker.encode()

        reasoning = self._reasoning
        if conversation.continues and (content := conversation.messages[-1]["content"].strip()):
            message_start = len(data.rstrip()) - len(content.encode())
            if last(reasoning.opening) >= max(last(reasoning.closing), message_start, 0):
                return "reasoning"
            return "text"
        if ends_with(reasoning.opening):
            return "reasoning"
        if ends_with(reasoning.closing):
            return "answer"
        return "text" if conversation.continues else "turn"


def id_of(token: str, tokenizer: _native.Tokenizer) -> int:
    return tokenizer.encode(token, add_special_tokens=False)[-1]
