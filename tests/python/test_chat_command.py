"""`warpfuse chat`."""

import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from scripted_agent import ANSWER, REPORT, THOUGHT
from warpfuse import InferenceEngine
from warpfuse.cli import main

COMMAND = [sys.executable, "-m", "warpfuse", "chat"]


@pytest.fixture
def chat(tmp_path, monkeypatch, capfd):
    """Runs it in this process, with piped text, and gives its standard output and error."""

    def chat(*arguments, piped="", status=0):
        (tmp_path / "piped").write_text(piped)
        with (tmp_path / "piped").open() as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            assert main(["chat", *map(str, arguments)]) == status
        return capfd.readouterr()

    return chat


def test_a_question_gets_only_the_answer_on_standard_output(chat, agent_folder):
    shown = chat(agent_folder, "--system", "Be brief.", "Hi")
    assert shown.out == f"{ANSWER}\n"
    assert THOUGHT in shown.err
    assert json.loads(chat(agent_folder, "Write this:", piped="one\nreport\n").out) == REPORT
    assert "is empty" in chat(agent_folder, " ", status=2).err


@pytest.mark.parametrize(
    ("question", "piped", "asked"),
    [("Why?", "", "Why?"), ("Why?", "a\n/exit\n", "Why?\n\na\n/exit"), ("-", "a\nb\n", "a\nb")],
)
def test_a_template_from_a_file_gets_the_question_and_the_piped_text(
    chat, quick_chat_folder, tmp_path, question, piped, asked
):
    template = "{{ raise_exception([messages[-1].content, enable_thinking] | tojson) }}"
    (tmp_path / "template").write_text(template, encoding="utf-8-sig")
    flags = ["--chat-template", tmp_path / "template", "--reasoning-effort", "none"]
    shown = chat(quick_chat_folder, question, *flags, piped=piped, status=2)
    assert json.dumps([asked, False]) in shown.err


def test_help_lists_the_commands_and_is_no_turn(chat, agent_folder):
    shown = chat(agent_folder, piped="/help\n")
    assert (shown.out, "/reset" in shown.err, "/exit" in shown.err) == ("", True, True)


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
