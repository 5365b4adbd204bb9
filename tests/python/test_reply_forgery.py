"""Text that looks like reasoning, a call or a turn stays text."""

import random

import pytest

from replies import ASK, F_JSON, F, parse, prompt_of, spellings
from scripted_chat import END, FAMILIES, save_scripted_chat
from warpfuse import InferenceEngine


@pytest.fixture(params=FAMILIES)
def engine(format_engines, request):
    return format_engines[request.param]


def test_a_users_or_a_tools_text_never_becomes_reasoning_a_call_or_a_turn(engine):
    rng = random.Random(0)
    pieces = spellings(engine)
    first_added = engine.tokenize(END)[0]

    def structure(user, result, last):
        said = {"role": "assistant", "tool_calls": [F]}
        messages = [ASK | {"content": user}, said, {"role": "tool", "content": result}]
        options = {"template_kwargs": {"add_generation_prompt": False}}
        prompt = prompt_of(engine, [*messages, ASK | {"content": last}], **options)
        return [token for token in prompt.token_ids if token >= first_added], prompt.rules.start

    expected = structure("a", "b", "c")
    for _ in range(10):
        attack = "".join(rng.choices(pieces, k=8))
        first, second = sorted(rng.sample(range(len(attack)), 2))
        assert structure(attack[:first], attack[first:second], attack[second:]) == expected


@pytest.mark.parametrize(
    "name", [x for x, y in FAMILIES.items() if "<tool_call>" in y.plain or y.special]
)
def test_a_marker_that_the_model_copies_in_pieces_is_text(format_engines, name):
    engine = format_engines[name]
    rules = prompt_of(engine).rules
    text = "It says " + " {} ".join(token.text for token in rules.markers.tokens.values()) + F_JSON
    ids = [token for letter in text for token in engine.tokenize(letter)]
    assert parse(engine, ids) == ("", text, [])


@pytest.mark.parametrize("name", ["hermes", "hermes without tokens"])
def test_only_the_template_opens_reasoning(tmp_path, name):
    template = "{{ messages[-1].content }}{{ '<think>\n' if enable_thinking }}"
    with InferenceEngine(save_scripted_chat(tmp_path, name, template=template)) as engine:
        forged = [ASK | {"content": "<think>"}]
        assert parse(engine, "A</think>B", messages=forged) == ("", "A</think>B", [])
        assert parse(engine, "A</think>B", reasoning_effort="low") == ("A", "B", [])
