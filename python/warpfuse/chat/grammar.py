"""The grammars that constrain a reply: its answer after any reasoning, and its calls."""

import json
from contextlib import suppress

import llguidance

from warpfuse._grammar import Grammar, check_schema_size, grammar_of, refusing
from warpfuse.chat.lark import Lark
from warpfuse.chat.markers import Markers
from warpfuse.chat.rules import ReplyRules
from warpfuse.constraints import Constraints, Masks

_TOOLS_SECONDS = 2  # to compile them all


def masks_of(rules: ReplyRules, constraints: Constraints) -> Masks:
    """Calls and an answer have a grammar each, since one lexer could not always tell them apart."""
    answers = [_answer(rules, *rules.answer)] if rules.answer and not rules.must_call else []
    if not rules.constrains_calls:
        return constraints.compile(*answers)
    if rules.must_call:
        with suppress(ValueError):  # a schema that is not strict binds only if it can
            return constraints.compile(_calls(rules, only_strict=False))
    return constraints.compile(*answers, _calls(rules, only_strict=True))


def _answer(rules: ReplyRules, option: str, source: str) -> Grammar:
    alone = grammar_of(option, source)
    lark = Lark(rules.markers, {}, rules.one_call)
    with refusing(option):
        if option == "regex":
            answer = lark.terminal(f"/{llguidance.regex_to_lark(source, '')}/")
        else:
            answer = lark.json(json.loads(source))
    start = rules.format.reasoning_rule(lark, rules), rules.format.answer_rule(lark, rules, answer)
    return alone._replace(source=lark.source(*start))


def _calls(rules: ReplyRules, only_strict: bool) -> Grammar:
    parameters = {}
    for name, tool in rules.tools.items():
        schema = tool.parameters if tool.is_strict or not only_strict else {}
        with refusing(f"the parameters of the tool {name!r}"):
            check_schema_size(json.dumps(schema, allow_nan=False))
        parameters[name] = {**schema, "type": "object"}

    def source(markers: Markers) -> str:
        lark = Lark(markers, parameters, rules.one_call)
        format = rules.format
        return lark.source(format.reasoning_rule(lark, rules), format.calls_rule(lark, rules))

    # A trial has a vocabulary of bytes, where a control character can stand for each token.
    tokens = rules.markers.tokens.values()
    in_bytes = Markers(token._replace(id=index) for index, token in enumerate(tokens))
    with refusing("tools"):
        return Grammar("tools", source(rules.markers), source(in_bytes), _TOOLS_SECONDS)
