"""Chat with a real model: from Python, and in the terminal."""

import os
import pty
import select
import signal
import subprocess
import sys

import pytest
import torch
import transformers

from scripted_model import PROMPT_TOKENS, save_scripted_model
from warpfuse import InferenceEngine

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COMMAND = [sys.executable, "-m", "warpfuse", "chat"]


def test_a_reply_is_that_of_transformers(smollm2_folder, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2_folder, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    with InferenceEngine(smollm2_folder, device=device, precision="fp32") as engine:
        reply = engine.chat(QUESTION, max_tokens=20)
        assert reply.token_ids == expected.tolist()
        assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert "".join(engine.chat_stream(QUESTION, max_tokens=20)) == reply.text
        second = engine.chat(QUESTION, max_tokens=5, n=2, seed=3)[1]
        assert (
            second.token_ids == engine.chat(QUESTION, max_tokens=5, temperature=1, seed=4).token_ids
        )


def test_a_reply_with_no_limit_runs_to_the_end_of_the_context(gpt2_folder, tmp_path):
    with InferenceEngine(save_scripted_model(tmp_path, gpt2_folder, "a", positions=512)) as engine:
        assert len(engine.chat(QUESTION, ignore_eos=True).token_ids) == 512 - PROMPT_TOKENS
        assert len(engine.complete([1], ignore_eos=True).token_ids) == 256


def test_piped_lines_are_turns_until_a_reset(smollm2_folder):
    lines = ["My name is Ada.", "", "What is my name?", "/reset", "What is my name?", "/exit", "No"]
    flags = ["--system", "Be brief.", "--max-tokens", "12", "--precision", "int8"]
    result = subprocess.run(
        [*COMMAND, smollm2_folder, *flags], input="\n".join(lines), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr

    expected = ""
    with InferenceEngine(smollm2_folder, precision="int8") as engine:
        for questions in (lines[0:3:2], lines[4:5]):
            messages = [{"role": "system", "content": "Be brief."}]
            for question in questions:
                messages.append({"role": "user", "content": question})
                reply = engine.chat(messages, max_tokens=12).text
                messages.append({"role": "assistant", "content": reply})
                expected += reply + "\n"
    assert result.stdout == expected


def test_a_base_model_is_pointed_to_generate(gpt2_folder):
    result = subprocess.run([*COMMAND, gpt2_folder], input="", capture_output=True, text=True)
    assert result.returncode == 1
    assert "warpfuse generate" in result.stderr


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_terminal_has_line_editing_and_ctrl_c_stops_only_the_reply(smollm2_folder):
    flags = ["--device", "cpu", "--regex", "(la ){1500}", "--max-context", "2000"]
    child, terminal = pty.fork()
    if child == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execve(COMMAND[0], [*COMMAND, smollm2_folder, *flags], os.environ | {"TERM": "xterm"})

    def read_until(wanted):
        seen = b""
        while wanted not in seen:
            assert select.select([terminal], [], [], 60)[0], seen
            seen += os.read(terminal, 4096)
        return seen

    try:
        read_until(b"> ")
        os.write(terminal, b"Sing\r")
        read_until(b"la la ")
        os.write(terminal, b"\x03")
        assert read_until(b"> ").count(b"la") < 500
        os.write(terminal, b"exit\x01/\r")  # Ctrl-A goes to the start of the line
        with pytest.raises(OSError, match="Input/output"):  # the program has left
            read_until(b"la la ")
        assert os.waitpid(child, 0)[1] == 0
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        os.close(terminal)
