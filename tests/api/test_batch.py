"""`core run-batch`, with a real engine."""

import json

import pytest

from core.errors import StartupError
from core_api.batch.lines import read_lines
from core_api.batch.results import ResultsFile
from core_api.settings import BatchSettings
from tests.api.actor import FORECAST, THOUGHT

ASK = [{"role": "user", "content": "Naïve\u2028question"}]


def request(name, url="/v1/completions", **body):
    line = {"custom_id": name, "method": "POST", "url": url, "body": {"temperature": 0} | body}
    return json.dumps(line, ensure_ascii=False).encode()


def lines_of(path, data):
    path.write_bytes(data)
    return read_lines(BatchSettings(input_file=path, output_file="unused"))


def test_bad_lines_are_reported_the_rest_run_and_a_second_run_resumes(
    run_command, actor_model, tmp_path
):
    source, sink = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [
        request("chat", "/v1/chat/completions", messages=ASK, stream=True),
        b"",
        b'{"custom_id": "torn", ',
        request("text", prompt="<|tell|>"),
        request("text", prompt="again"),
        request("invalid", prompt=[-1]),
        request("elsewhere", "/v1/audio/speech"),
        b'{"custom_id": "\xe9"}',
        request("claude", "/v1/messages", messages=ASK, max_tokens=20),
    ]

    def run():
        source.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
        status, log = run_command("run-batch", actor_model, "-i", source, "-o", sink)
        assert status == 0, log
        return log, [json.loads(line) for line in sink.read_bytes().splitlines()]

    log, records = run()
    chat, torn, text, repeated, invalid, elsewhere, latin, claude = records
    assert "3 answered, 5 failed" in log
    assert chat["response"]["body"]["choices"][0]["message"]["reasoning"] == THOUGHT
    assert (text["response"]["body"]["choices"][0]["text"], text["error"]) == (FORECAST, None)
    assert claude["response"]["body"]["content"][0]["thinking"] == THOUGHT
    assert (invalid["custom_id"], invalid["response"]["status_code"]) == ("invalid", 400)
    failures = (torn, repeated, invalid, elsewhere, latin)
    causes = ("not valid JSON", "Line 4 has the same", "token id -1", '"url"', "not UTF-8")
    for record, number, cause in zip(failures, (3, 5, 6, 7, 8), causes, strict=True):
        assert (record["error"]["line"], cause in record["error"]["message"]) == (number, True)

    sink.write_bytes(sink.read_bytes()[:-40])  # as when the machine dies
    lines[2] = request("mended", prompt="<|tell|>")
    log, again = run()
    assert "4 answered (2 by an earlier run), 4 failed" in log
    assert (again[0], again[2], len(again)) == (chat, text, len(records))
    assert [again[i]["response"]["status_code"] for i in (1, 7)] == [200, 200]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\r\n", "\r", "\n \n"])
def test_how_a_file_is_saved_changes_nothing(tmp_path, encoding, ending):
    plain = b"\n".join(request(name, "/v1/chat/completions", messages=ASK) for name in "ab")
    saved = plain.decode().replace("\n", ending).encode(encoding)
    expected, found = (lines_of(tmp_path / "in", data) for data in (plain, saved))
    assert [(x.id, x.body, x.error) for x in found] == [(x.id, x.body, None) for x in expected]


def test_a_utf16_file_that_was_cut_short_loses_only_its_last_line(tmp_path):
    text = b"\n".join(request(name, prompt="x") for name in "ab").decode()
    whole, cut = lines_of(tmp_path / "in", text.encode("utf-16")[:-1])
    assert (whole.custom_id, whole.error, "not UTF-8" in cut.error) == ("a", None, True)


def test_an_output_file_that_holds_anything_else_is_left_alone(run_command, tmp_path):
    sink = tmp_path / "out"
    (line,) = lines_of(tmp_path / "in", request("a", prompt="first"))
    results = ResultsFile(sink, [line], overwrite=False)
    results.add(line, 200, {})
    results.close()
    changed = lines_of(tmp_path / "in", request("a", prompt="second"))
    for content, cause in ((sink.read_bytes(), "another request"), (b"notes", "not a result")):
        sink.write_bytes(content)
        with pytest.raises(StartupError, match=f"{cause}.*--overwrite"):
            ResultsFile(sink, changed, overwrite=False)
        assert sink.read_bytes() == content

    status, log = run_command(
        "run-batch", "-i", tmp_path / "in", "-o", tmp_path / "in", "--overwrite"
    )
    assert (status, "same file" in log) == (1, True)


def test_a_full_disk_ends_the_run_with_one_line(run_command, tmp_path):
    (tmp_path / "in").write_bytes(request("a", "/v1/nowhere") + b"\n" + request("b", prompt="x"))
    status, log = run_command("run-batch", "-i", tmp_path / "in", "-o", "/dev/full")
    assert (status, log.count("\n"), "/dev/full: No space left" in log) == (1, 1, True)
