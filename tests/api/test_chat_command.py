"""`core chat`, through a pipe and on a terminal."""

import io
import os
import pty
import select
import subprocess
import threading
import time
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.cli import main
from core_api.clients.chat.settings import DEFAULT_URL, ChatSettings
from core_api.clients.chat.terminal import escape_controls
from tests.api.scripted import count_tokens, delta, refusal, say, scripted
from tests.support.checkpoints import SMOL
from tests.support.processes import CORE, run_core


def shout(body):
    return say(body, body["messages"][-1]["content"].upper())


def said(body):
    return [message["content"] for message in body["messages"]]


@pytest.fixture
def chat(capsys, monkeypatch):
    def run(url, typed, *flags, status=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        found = main(["chat", "--url", url, *flags])
        shown = capsys.readouterr()
        assert found == status, shown.err
        return shown

    return run


class Screen:
    def __init__(self, process, keyboard):
        self.process, self.keyboard, self.text = process, keyboard, ""

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def expect(self, wanted):
        """Returns what came before it."""
        while wanted not in self.text:
            assert select.select([self.keyboard], [], [], 240)[0], self.text
            self.text += os.read(self.keyboard, 4096).decode(errors="replace")
        before, _, self.text = self.text.partition(wanted)
        return before


@contextmanager
def on_terminal(*arguments):
    keyboard, device = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    command = ["setsid", "--ctty", *CORE, "chat", *arguments]  # so that Ctrl-C is a signal
    process = subprocess.Popen(command, env=environment, **streams)
    try:
        yield Screen(process, keyboard)
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(device)


def test_a_real_server_answers_as_it_does_the_official_client(chat, server, client):
    messages, answers = [{"role": "system", "content": "Be brief."}], []
    for question in ("I am Ada.", "Who am I?"):
        messages.append({"role": "user", "content": question})
        reply = client.chat.completions.create(
            model="smol", messages=messages, temperature=0, max_tokens=5
        )
        answers.append(reply.choices[0].message.content)
        messages.append({"role": "assistant", "content": answers[-1]})
    flags = ["--system-prompt=Be brief.", "--temperature=0", "--max-tokens=5"]
    assert chat(server.url, "I am Ada.\nWho am I?\n", *flags).out == "\n".join(answers) + "\n"


def test_commands_change_the_history_and_the_sampling(chat):
    typed = [
        *("\ufeffone\r", "", "two", "/undo", "/system Be kind.", "/set top-p 0.5", "/set seed"),
        *("/etc/passwd?", "/retry", "/clear", '"""', "/a", "", 'b"""', " /exit", "/exit", "never"),
    ]
    with scripted(shout) as server:
        shown = chat(server.url, "\n".join(typed), "--seed=1", "--model-name=other", "--dtype=half")
    assert [*map(said, server.bodies)] == [
        ["one"],
        ["one", "ONE", "two"],
        *[["Be kind.", "one", "ONE", "/etc/passwd?"]] * 2,
        ["Be kind.", "/a\n\nb"],
        ["Be kind.", "/a\n\nb", "/A\n\nB", " /exit"],
    ]
    first, *_, last = server.bodies
    assert (first["model"], first["seed"], "top_p" in first) == ("other", 1, False)
    assert (last["top_p"], "seed" in last) == (0.5, False)
    assert shown.out == "ONE\nTWO\n/ETC/PASSWD?\n/ETC/PASSWD?\n/A\n\nB\n /EXIT\n"
    assert "no effect: --dtype." in shown.err


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("/claer", "Did you mean /clear?"),
        ("/set temprature 1", "Did you mean temperature?"),
        ("/set top_p 2", "top_p should be less than or equal to 1"),
        ("/retry", "Nothing has been said"),
        ("hello\nagain", "HTTP 500: Oh\\x1b[2J"),
    ],
)
def test_a_failure_stops_a_script(chat, typed, message):
    with scripted(lambda body: refusal(500, "Oh\x1b[2J")) as server:
        assert message in chat(server.url, typed, status=1).err
    assert len(server.bodies) <= 1


def test_an_empty_answer_is_reported_and_can_be_retried(chat):
    texts = iter(["Yes", "", "", "No"])
    with scripted(lambda body: say(body, next(texts))) as server:
        shown = chat(server.url, "one\ntwo\n/retry\n/retry")
    assert (shown.out, shown.err.count("was empty")) == ("Yes\nNo\n", 2)
    assert said(server.bodies[-1]) == ["one", "Yes", "two"]


def test_quick_sends_one_message(chat):
    with scripted(shout) as server:
        assert chat(server.url, "unread", "-q", "/help").out == "/HELP\n"
        assert chat(server.url, "one\ntwo\n", "--quick", "-").out == "ONE\nTWO\n"


def test_a_model_runs_here_unless_a_server_is_named(capsys):
    assert ChatSettings.create().server == DEFAULT_URL
    assert ChatSettings.create(model="gpt2").server is None
    assert ChatSettings.create(model="gpt2", url="host:1").server == "http://host:1"
    assert main(["chat", "gpt2", "-q", "fp8"]) == 1
    assert "--quantization fp8" in capsys.readouterr().err


def test_reasoning_and_escapes_stay_out_of_the_answer(chat):
    def script(body):
        yield delta(reasoning="Let me\x1b")
        yield delta(reasoning_content="[2J think")
        yield from say(body, "a\x1b", "]0;title\x07\r\x9b\n\tb")

    with scripted(script) as server:
        shown = chat(server.url, "one\ntwo")
    assert shown.out == "a\\x1b]0;title\\x07\\r\\x9b\n\tb\n" * 2
    assert shown.err == "Let me\\x1b[2J think\n" * 2
    assert said(server.bodies[1]) == ["one", "a\x1b]0;title\x07\r\x9b\n\tb", "two"]


@given(st.text(st.characters(categories=["Cc", "Cs", "L"])))
def test_no_control_reaches_the_terminal_and_writing_is_left_alone(text):
    assert escape_controls(text).replace("\n", "").replace("\t", "").isprintable()
    writing = "👩\u200d💻 می\u200cشود\u3000日本\xa0é\n\t\\"
    assert escape_controls(writing + text).startswith(writing)


@pytest.mark.parametrize("stated", [None, 100])
def test_a_full_context_forgets_the_oldest_turns(chat, stated):
    def script(body):
        return refusal(400, "Over the context length.") if count_tokens(body) > 95 else shout(body)

    questions = [f"{index} a b c d e f g" for index in range(12)]
    with scripted(script, stated) as server:
        shown = chat(server.url, "\n".join(questions), "--system-prompt=Stay.")
    assert shown.out.splitlines() == [question.upper() for question in questions]
    assert "The context is full" in shown.err
    system, *recent = said(server.bodies[-1])
    assert system == "Stay."
    assert 1 < len(recent[::2]) < 6
    assert recent[::2] == questions[-len(recent[::2]) :]
    if stated:
        assert max(map(count_tokens, server.bodies)) <= 80  # which leaves room to answer


def test_on_a_terminal_ctrl_c_stops_the_answer_and_failures_end_nothing():
    hung_up = threading.Event()

    def endless():
        try:
            yield delta(reasoning="Hm")
            yield delta(content="So far")
            while True:
                time.sleep(0.02)
                yield b": keep-alive\n\n"
        finally:
            hung_up.set()

    def script(body):
        if "huge" in said(body):
            return refusal(400, "The prompt is too long.")
        return endless() if said(body) == ["go"] else shout(body)

    with scripted(script) as server, on_terminal("--url", server.url) as screen:
        screen.expect("> ")
        screen.type("go\n")
        screen.expect("\x1b[2mHm\x1b[0m\r\nSo far")
        screen.type("\x03")
        screen.expect("Stopped.")
        assert hung_up.wait(60)
        for keys, reply in [("huge\n", "too long"), ("\x1b[200~a\nb\x1b[201~\n", "A\r\nB")]:
            screen.expect("> ")
            screen.type(keys)
            screen.expect(reply)
        screen.expect("> ")
        screen.type("\x04")
        assert screen.process.wait(60) == 0
    assert said(server.bodies[-1]) == ["go", "So far", "a\nb"]


@pytest.mark.full
def test_a_reader_that_leaves_ends_the_chat_quietly():
    with scripted(lambda body: say(body, *["word\n"] * 100_000)) as server:
        command = [*CORE, "chat", "--url", server.url, "-q", "Hi"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout.readline() == b"word\n"
            process.stdout.close()
            assert process.stderr.read() == b""
    assert process.returncode == 0


@pytest.mark.full
def test_a_local_model_answers_as_the_server_does_and_survives_ctrl_c(chat, server):
    expected = chat(server.url, "Say hello.", "--temperature=0", "--max-tokens=6").out.strip()
    with on_terminal(SMOL, "--temperature=0", "--max-model-len=400") as screen:
        screen.expect("commands.")
        screen.expect("> ")
        screen.type("Write a very long story.\n")
        screen.expect(" the ")
        screen.type("\x03")
        screen.expect("Stopped.")
        for keys, reply in [
            ("word " * 500 + "\n", "maximum context length"),
            ("/clear\n", "forgotten"),
            ("/set max_tokens 6\n", "max_tokens 6"),
            ("Say hello.\n", expected),
            (
                "The sky is blue. " * 70 + "What colour is the sky?\n",
                "the oldest turn was forgotten",
            ),
        ]:
            screen.expect("> ")
            screen.type(keys)
            screen.expect(reply)
        screen.expect("> ")
        screen.type("/exit\n")
        assert screen.process.wait(60) == 0


@pytest.mark.full
def test_a_local_model_needs_a_template_and_its_reasoning_is_told_apart():
    done = run_core("chat", "gpt2", input="Hi")
    assert (done.returncode, "--chat-template" in done.stderr) == (1, True)
    template = "--chat-template={{ messages[-1].content }}<think>"
    flags = ["--reasoning-parser=deepseek_r1", "--max-tokens=4", "--log-level=error"]
    done = run_core("chat", "gpt2", template, *flags, "--temperature=0", input="One two")
    assert (done.returncode, done.stdout) == (0, "")
    assert done.stderr.partition("The answer was cut short")[0].strip()
