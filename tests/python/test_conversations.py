"""What a conversation may hold, and how it reaches a template that cannot take it as it is."""

import pytest
from openai.types.chat import ChatCompletionMessage

from scripted_chat import save_scripted_chat
from warpfuse import InferenceEngine, ToolCall

TOOL = {"type": "function", "function": {"name": "clock"}}
TURNS = "{% for m in messages %}CHECK[{{ m.role }}:{{ m.content }}CALLS]{% endfor %}"
CALLS = "{% for c in m.tool_calls %}({{ c.function.arguments | tojson }}){% endfor %}"
IDS = "{% for c in m.tool_calls %}({{ c.id }}{{ c.function.arguments.x }}){% endfor %}"


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*ids, content=None, **fields):
    calls = [
        {"id": x, "function": {"name": "clock", "arguments": f'{{"x": "{x[-1]}"}}'}} for x in ids
    ]
    return say("assistant", content, tool_calls=calls, **fields)


def result(call_id):
    return say("tool", call_id[-1].upper(), tool_call_id=call_id)


def template(refused="false", calls=CALLS):
    check = f"{{% if {refused} %}}{{{{ raise_exception('No') }}}}{{% endif %}}"
    return "{% if tools %}{% endif %}" + TURNS.replace("CHECK", check).replace("CALLS", calls)


ASK = say("user", "Q")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_scripted_chat(tmp_path_factory.mktemp("chat"), "hermes")


@pytest.fixture
def render(folder):
    def run(source, messages, **options):
        with InferenceEngine(folder, device="cpu", threads=1, chat_template=source) as engine:
            ids = engine.chat_prompt(messages, **options)
            return engine.detokenize(ids, skip_special_tokens=False)

    return run


LATE_SYSTEM = [say("system", "S"), say("developer", "D"), ASK, say("system", "L")]
ALTERNATE = "m.role == (loop.previtem or {}).role"
TWO_CALLS = [ASK, calling("a", "b"), result("b"), result("a")]
BAD_ID = "([m] + (m.tool_calls or [])) | map(attribute='{}') | select | map('length')"
BAD_ID += " | select('ne', 9) | list"
FITS = {
    "as it is": (template(), LATE_SYSTEM, "[system:S][system:D][user:Q][system:L]"),
    "one system message": (
        template("m.role == 'system' and not loop.first"),
        LATE_SYSTEM,
        "[system:S\n\nD][user:Q][user:L]",
    ),
    "no system message, and turns that alternate": (
        template(f"m.role == 'system' or {ALTERNATE}"),
        [*LATE_SYSTEM, say("assistant", "A"), calling("a")],
        '[user:S\n\nD\n\nQ\n\nL][assistant:A({"x": "a"})]',
    ),
    "a system message only before a user's last": (
        template().replace(
            "{{ m.content }}",
            "{{ m.content if m.role != 'system' or messages[-1].role == 'user' }}",
        ),
        [say("system", "S"), ASK, calling("a"), result("a")],
        '[user:S][user:Q][assistant:({"x": "a"})][tool:A]',
    ),
    "ids of nine characters": (
        template(
            BAD_ID.format("id") + " or " + BAD_ID.format("tool_call_id"),
            IDS + "{{ m.tool_call_id }}",
        ),
        [ASK, calling("toolu_a", "12345678b"), result("12345678b"), result("toolu_a")],
        "[user:Q][assistant:(c00000001a)(12345678bb)][tool:B12345678b][tool:Ac00000001]",
    ),
    "ids of nine characters, which it does not show": (
        template(BAD_ID.format("id"), calls=""),
        [ASK, calling("toolu_a")],
        "[user:Q][assistant:]",
    ),
    "one call a turn": (
        template("(m.tool_calls or []) | length > 1"),
        TWO_CALLS,
        '[user:Q][assistant:({"x": "a"})][tool:A][assistant:({"x": "b"})][tool:B]',
    ),
    "no user after a tool": (
        template("m.role == 'user' and (loop.previtem or {}).role == 'tool'"),
        [ASK, calling("a"), result("a"), ASK],
        '[user:Q][assistant:({"x": "a"})][tool:A][assistant: ][user:Q]',
    ),
    "no results": (
        template("m.role == 'tool'"),
        [ASK, calling("a"), result("a")],
        '[user:Q][assistant:({"x": "a"})][user:<tool_response>\nA\n</tool_response>]',
    ),
    "calls only with null content, and arguments as text": (
        "{% for m in messages %}{% for c in m.tool_calls if m.content is none %}"
        "{{ '(' + c.function.arguments + ')' }}{% else %}[{{ m.content }}]{% endfor %}{% endfor %}",
        [ASK, calling("a", content=""), result("a"), calling("b", content="So")],
        '[Q]({"x": "a"})[A][So\n\n'
        '<tool_call>\n{"name": "clock", "arguments": {"x": "b"}}\n</tool_call>]',
    ),
    "arguments that were cut short": (
        template(
            calls="{% for c in m.tool_calls %}{{ c.function.arguments | dictsort }}{% endfor %}"
        ),
        [ASK, say("assistant", "", tool_calls=[{"name": "clock", "arguments": '{"x'}])],
        """[user:Q][assistant:[('arguments', '{"x')]]""",
    ),
    "not both text and reasoning beside a call": (
        template("m.content and m.thinking", "{{ m.thinking }}" + CALLS),
        [ASK, calling("a", content="So", reasoning="Hm")],
        '[user:Q][assistant:Hm\n\nSo({"x": "a"})]',
    ),
    "text after the results of its calls": (
        "{% for m in messages %}{{ m.reasoning_content }}"
        + CALLS
        + "{{ m.content if not m.tool_calls }}{% endfor %}|"
        "{% for m in messages if m.tool_calls %}{{ m.content }}{% endfor %}",
        [ASK, calling("a", content="So"), result("a")],
        'QSo({"x": "a"})A|',
    ),
    "reasoning as a part": (
        template().replace(
            "{{ m.content }}",
            "{% if m.content is string %}{{ m.content }}{% else %}{% for x in m.content %}"
            "{{ x.text or '[THINK]' + x.thinking }}{% endfor %}{% endif %}",
        ),
        [
            ASK,
            say(
                "assistant", [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "A"}]
            ),
        ],
        "[user:Q][assistant:[THINK]HmA]",
    ),
    "parts of text": (
        template(),
        [say("user", [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}])],
        "[user:A\nB]",
    ),
    "the objects of OpenAI's client, and of ours": (
        template(calls=CALLS + "{{ m.name }}"),
        [
            ChatCompletionMessage(role="assistant", content="A"),
            say("assistant", "", tool_calls=[ToolCall(name="clock", arguments={}, id="a")]),
            result("a"),
        ],
        "[assistant:A][assistant:({})][tool:Aclock]",
    ),
}


@pytest.mark.parametrize("name", FITS)
def test_a_template_gets_the_form_that_it_takes(render, name):
    source, messages, expected = FITS[name]
    assert render(source, messages) == expected


def test_a_template_without_tools_shows_them_and_past_calls_in_hermes_form(render):
    source = TURNS.replace("CHECK", "").replace("CALLS", "")
    system, rest = render(source, [say("system", "S"), *TWO_CALLS], tools=[TOOL]).split("][user:Q]")
    assert system.startswith("[system:S\n\n")
    assert '<tools>\n{"type": "function", "function": {"name": "clock"}}\n</tools>' in system
    assert "<tool_call>" in system
    call = '<tool_call>\n{"name": "clock", "arguments": {"x": "%s"}}\n</tool_call>'
    results = "<tool_response>\nB\n</tool_response>\n<tool_response>\nA\n</tool_response>"
    assert rest == f"[assistant:{call % 'a'}\n{call % 'b'}][user:{results}]"
    assert render(source, [ASK], tools=[TOOL], tool_choice="none") == "[user:Q]"


def test_past_calls_that_a_template_omits_get_the_models_own_token(tmp_path):
    folder = save_scripted_chat(tmp_path, "granite")
    source = "{{ tools | tojson }}<|tool_call|>{% for m in messages %}{{ m.content }}{% endfor %}"
    with InferenceEngine(folder, device="cpu", threads=1, chat_template=source) as engine:
        [marker] = engine.tokenize("<|tool_call|>")
        said = calling("a", content="<|tool_call|>")
        ids = engine.chat_prompt([ASK, said, say("tool", "<|tool_call|>")], tools=[TOOL])
        assert engine.detokenize(ids[ids.index(marker, ids.index(marker) + 1) :]) == (
            '[{"name": "clock", "arguments": {"x": "a"}}]<|tool_call|>'
        )
    assert ids.count(marker) == 2


def test_tools_go_where_the_template_looks_and_get_the_fields_that_it_needs(render):
    in_message = "{% for m in messages %}{{ m.content }}{{ m.tools }}{% endfor %}"
    assert render(in_message, [ASK], tools=[TOOL]) == '[{"name": "clock"}]Q'
    joined = "{% for x in tools %}{{ x.function.name + ':' + x.function.description }}{% endfor %}"
    assert render(joined, [ASK], tools=[TOOL, {"name": "flat"}]) == "clock:flat:"


@pytest.mark.parametrize(
    ("effort", "expected"),
    [("none", "False low"), ("minimal", "True low"), ("medium", "True high"), ("max", "True high")],
)
def test_reasoning_effort_becomes_the_nearest_that_the_template_takes(render, effort, expected):
    source = "{{ enable_thinking }} {{ {'low': 'low', 'high': 'high'}[reasoning_effort] + '' }}"
    assert render(source, [ASK], reasoning_effort=effort) == expected
    options = {"reasoning_effort": effort, "template_kwargs": {"enable_thinking": 1}}
    assert render(source, [ASK], **options).startswith("1 ")


def test_a_continued_message_ends_the_prompt(render):
    messages, source = [ASK, say("assistant", "It is ")], template() + "{{ add_generation_prompt }}"
    assert render(source, messages, continue_final_message=True) == "[user:Q][assistant:It is "
    trimming = source.replace("m.content", "m.content | trim")
    assert render(trimming, messages, continue_final_message=True) == "[user:Q][assistant:It is"
    with pytest.raises(ValueError, match="drops the message"):
        render("Q", messages, continue_final_message=True)


@pytest.mark.parametrize(
    ("messages", "options", "error", "message"),
    [
        ("Hello", {}, TypeError, "messages must be a list like"),
        ([], {}, ValueError, "empty"),
        ([{"content": "a"}], {}, TypeError, "role"),
        ([{"role": "user", "text": "a"}], {}, ValueError, "content"),
        ([say("user", b"a")], {}, TypeError, "each value in messages"),
        ([say("user", "\ud800")], {}, ValueError, "surrogate"),
        ([say("user", [{"type": "image", "image": object()}])], {}, ValueError, "has image input"),
        ([say("tool", [{"type": "image_url"}])], {}, ValueError, "has image input"),
        ([ASK, say("user", [{"type": "input_audio"}])], {}, ValueError, r"\[1\] has audio input"),
        ([say("user", [{"video": "a.mp4"}])], {}, ValueError, "has video input"),
        ([say("user", "a", images=["a.png"])], {}, ValueError, "has image input"),
        ([say("user", [{"type": "file"}])], {}, ValueError, r'\["content"\]\[0\] must be like'),
        ([ASK], {"tools": [print]}, TypeError, "tools"),
        ([ASK], {"tool_choice": "required"}, ValueError, "no tool to call"),
        ([ASK], {"tool_choice": "any"}, ValueError, "tool_choice must be"),
        ([ASK], {"tool_choice": TOOL}, ValueError, "'clock', which is not one of the tools"),
        ([ASK], {"reasoning_effort": "lots"}, ValueError, "reasoning_effort must be one of"),
        ([calling("a")], {"continue_final_message": True}, ValueError, "text and no calls"),
        ([ASK], {"template_kwargs": {"continue_final_message": True}}, ValueError, "cannot set"),
    ],
)
def test_bad_conversations_are_refused(render, messages, options, error, message):
    with pytest.raises(error, match=message):
        render("Q", messages, **options)
