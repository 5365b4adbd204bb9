"""Tiny chat models for each format of reply: byte-level tokenizers and small templates."""

import json
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

END = "<|eot|>"


class Family(NamedTuple):
    call: str  # how its template writes the call `c`, whose function is `f`
    special: str = ""
    plain: str = ""  # added tokens that are not special
    calls: str = "..."  # what goes around the calls
    separator: str = ""
    thought: str = "<think>\nTHOUGHT\n</think>\n\n"

    @property
    def template(self):
        calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + self.call
        calls += "{{ '' if loop.last else " + repr(self.separator) + " }}{% endfor %}"
        thought = self.thought.replace("THOUGHT", "{{ m.reasoning_content }}")
        return (
            "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}:"
            f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{{{{ m.content }}}}"
            f"{{% if m.tool_calls %}}{self.calls.replace('...', calls)}{{% endif %}}{END}"
            "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
        )


def deepseek(text):
    return text.replace("|", "｜").replace("_", "▁")


_JSON = "{{ f | tojson }}"
_ARGUMENTS = "{{ f.arguments | tojson }}"
_TAGS = "<think> </think> <tool_call> </tool_call>"
_MISTRAL = {"special": "[TOOL_CALLS] [THINK] [/THINK]", "thought": "[THINK]THOUGHT[/THINK]"}
_GEMMA_VALUE = """{% macro value(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}
{{- '{' }}{% for k, v in x | dictsort %}{{ k }}:{{ value(v) }}{{ '' if loop.last else ',' }}
{%- endfor %}{{ '}' }}{% elif x is sequence %}[{% for v in x %}{{ value(v) }}
{{- '' if loop.last else ',' }}{% endfor %}]{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"""

FAMILIES = {
    "hermes": Family(f"<tool_call>\n{_JSON}\n</tool_call>", plain=_TAGS, separator="\n"),
    "hermes without tokens": Family(f"<tool_call>\n{_JSON}\n</tool_call>", separator="\n"),
    "llama3": Family(
        "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
        special="<|python_tag|> <|eom_id|>",
        separator="; ",
        thought="",
    ),
    "qwen_xml": Family(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
        "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>",
        plain=_TAGS,
        separator="\n",
    ),
    "mistral_list": Family(_JSON, calls="[TOOL_CALLS][...]", separator=", ", **_MISTRAL),
    "mistral": Family(
        "[TOOL_CALLS]{{ f.name }}[ARGS]" + _ARGUMENTS,
        **_MISTRAL | {"special": _MISTRAL["special"] + " [ARGS] [CALL_ID]"},
    ),
    "deepseek": Family(
        deepseek("<|tool_call_begin|>function<|tool_sep|>")
        + f"{{{{ f.name }}}}\n```json\n{_ARGUMENTS}\n```"
        + deepseek("<|tool_call_end|>"),
        plain="<think> </think>",
        calls=deepseek("<|tool_calls_begin|>...<|tool_calls_end|>"),
        separator="\n",
    ),
    "gemma4": Family(
        _GEMMA_VALUE + "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        special='<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_response>',
        thought="<|channel>thought\nTHOUGHT\n<channel|>",
    ),
    "harmony": Family(
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + _ARGUMENTS,
        special="<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
        separator="<|end|><|start|>assistant",
        thought="<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant",
    ),
    "granite": Family(_JSON, "<|tool_call|>", calls="<|tool_call|>[...]", separator=", "),
    "phi4": Family(
        _JSON,
        special="<|tool_call|> <|/tool_call|>",
        calls="<|tool_call|>[...]<|/tool_call|>",
        separator=", ",
        thought="",
    ),
}


def save_scripted_chat(folder, family, reply=None, template=None):
    """A GPT-2 to which all tokens are equally likely, or one that recites `reply`.

    It recites by position, so its prompt must be one token. By default the template sees to that:
    it writes one letter, and keeps the family's own text in a comment.
    """
    family = FAMILIES[family]
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END, "<|turn|>", *family.special.split()])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in family.plain.split()])
    tokenizer.save(str(folder / "tokenizer.json"))

    vocabulary, end = tokenizer.get_vocab_size(), tokenizer.token_to_id(END)
    if reply is None:
        save_reciter(folder, vocabulary, end, [], width=32, positions=8192)
    else:
        save_reciter(folder, vocabulary, end, [*tokenizer.encode(reply).ids, end])
        template = template or "{% if tools %}{% endif %}Q{# " + family.template + " #}"
    (folder / "chat_template.jinja").write_text(template or family.template)
    return folder


def save_reciter(folder, vocabulary, end, script, width=256, positions=None):
    """A GPT-2 that writes script[i] after position i, whatever the tokens are."""
    positions = positions or width
    shapes = {"wte.weight": (vocabulary, width), "lm_head.weight": (vocabulary, width)}
    layers = {"ln_1": (width,), "ln_2": (width,), "attn.c_attn": (width, 3 * width)}
    layers |= {"attn.c_proj": (width, width), "mlp.c_fc": (width, 32), "mlp.c_proj": (32, width)}
    for name, shape in layers.items():
        shapes |= {f"h.0.{name}.weight": shape, f"h.0.{name}.bias": shape[-1:]}
    weights = {name: np.zeros(shape, "f4") for name, shape in shapes.items()}
    weights["wpe.weight"] = np.eye(positions, width, dtype="f4")
    weights |= {"ln_f.weight": np.ones(width, "f4"), "ln_f.bias": np.zeros(width, "f4")}
    for position, token in enumerate(script):
        weights["lm_head.weight"][token, position] = 3
    save_file(weights, folder / "model.safetensors")

    config = {"model_type": "gpt2", "vocab_size": vocabulary, "eos_token_id": end, "n_layer": 1}
    config |= {"n_embd": width, "n_head": width // 32, "n_inner": 32, "n_positions": positions}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
