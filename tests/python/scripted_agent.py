"""A tiny GPT-2 that plays an agent's model, in Hermes syntax and with reasoning.

Its logits depend on the position alone. Each reply has its own range of positions, and the chat
template picks one by writing a prompt of that length.
"""

import json

import pydantic
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from scripted_chat import save_reciter

THOUGHT = "Let me think."
PLACE = {"city": "Köln"}
REPORT = {"city": "Köln", "degrees": 21}
RESULT = "cloudless"  # of the tool `weather`
ANSWER = "It is sunny in Köln."
WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}


class Report(pydantic.BaseModel):
    city: str
    degrees: int


def call(name, arguments):
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"


# The first whose key is somewhere in the messages or the tools is the reply.
REPLIES = {
    RESULT: ANSWER,
    "final_result": call("final_result", REPORT),  # pydantic-ai's tool for a structured answer
    '"Report"': call("Report", REPORT),  # and LangChain's
    "report": json.dumps(REPORT, ensure_ascii=False),
    "twice": f"{call('weather', PLACE)}\n{call('weather', {'city': 'Bonn'})}",
    "weather": f"I will look.\n{call('weather', PLACE)}",
    "": ANSWER,
}

_TEMPLATE = """\
{#- It calls in <tool_call>, and reasons in <think>. -#}
{%- set seen = [messages, tools] | tojson %}
{%- set starts = STARTS | selectattr("key", "in", seen) | map(attribute="start") %}
{{- "~" * (starts | first) }}"""


def save_scripted_agent(folder):
    replies = {key: f"<think>\n{THOUGHT}\n</think>\n\n{text}" for key, text in REPLIES.items()}
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(replies.values(), trainer)
    tokenizer.add_special_tokens(["<|end|>"])
    markers = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    tokenizer.save(str(folder / "tokenizer.json"))

    script, starts, end = [], [], tokenizer.token_to_id("<|end|>")
    for key, reply in replies.items():
        starts.append({"key": key, "start": len(script) + 1})
        script += [*tokenizer.encode(reply).ids, end]
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("STARTS", json.dumps(starts)))
    save_reciter(folder, tokenizer.get_vocab_size(), end, script, width=384)
    return folder
