"""`core bench serve --dataset-name agent`."""

import json
import statistics

import pytest

from core.cli import main
from core_api.clients.bench.agent import AgentDataset
from core_api.clients.bench.load_generator import LoadPoint, RequestTrace
from core_api.clients.bench.settings import ServeBenchSettings
from core_api.clients.bench.summary import describe, summarize_conversations
from tests.api.scripted import count_tokens, fill, refusal, say, scripted

SMALL = (
    "--dataset-name agent --agent-conversations 3 --agent-turns 3 --agent-system-len 32 "
    "--agent-task-len 8 --agent-tool-result-len 8 --agent-pause 0.01 --output-len 2 --num-warmups 0"
)


@pytest.fixture
def bench(capsys):
    def run(url, flags="", status=0):
        found = main(["bench", "serve", url, "--json", *SMALL.split(), *flags.split()])
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else json.loads(out)

    return run


def test_a_real_server_finds_each_turn_cached_up_to_its_new_part(bench, server):
    result = bench(server.url, "--agent-conversations 2 --agent-turns 2 --max-concurrency 1")
    first, second = result["turns"]
    assert (first["mean_input_tokens"], first["hit_rate"]) == (40, 32 / 80)  # the system prompt
    assert second["hit_rate"] * second["mean_input_tokens"] == pytest.approx(32)
    assert (result["completed"], result["total_output_tokens"]) == (4, 8)


def test_each_turn_repeats_the_conversation_with_the_servers_own_answers(bench):
    def script(body):
        return say(body, f"answer-{count_tokens(body)}", tokens=2)

    with scripted(script) as server:
        result = bench(server.url, "--backend openai-chat")
    sent = [body["messages"] for body in server.bodies]
    assert sorted(map(len, sent)) == [2] * 3 + [4] * 3 + [6] * 3
    assert len({messages[0]["content"] for messages in sent}) == 1
    assert len({messages[1]["content"] for messages in sent}) == 3
    for *before, answer, tool_result in (messages for messages in sent if len(messages) > 2):
        assert before in sent
        assert answer["content"] == f"answer-{count_tokens({'messages': before})}"
        assert (answer["role"], tool_result["role"]) == ("assistant", "user")
    assert result["hit_rate"] is None
    assert any("--enable-prompt-tokens-details" in note for note in result["notes"])


def test_runs_differ_in_their_tag_alone_unless_it_or_the_seed_is_given(bench):
    def prompts(flags):
        with scripted(fill) as server:
            bench(server.url, flags)
        return sorted(body["prompt"].split() for body in server.bodies)

    one, other = prompts(""), prompts("")
    assert one[0][:4] != other[0][:4]
    assert [words[4:] for words in one] == [words[4:] for words in other]
    assert prompts("--agent-tag a") == prompts("--agent-tag a") != prompts("--agent-tag b")
    assert [words[4:] for words in prompts("--seed 1")] != [words[4:] for words in one]


def test_results_and_pauses_have_the_means_asked_for_and_a_long_tail():
    settings = ServeBenchSettings.create(
        dataset_name="agent", agent_conversations=400, agent_tool_result_len=50, agent_pause=2
    )
    later = [turn for each in AgentDataset(settings).conversations() for turn in each.turns[1:]]
    for values, mean in (([len(t.words) for t in later], 50), ([t.pause for t in later], 2)):
        assert statistics.fmean(values) == pytest.approx(mean, rel=0.05)
        assert statistics.median(values) < 0.9 * mean < 3 * mean < max(values) <= 4 * mean


def test_figures_by_turn_follow_their_definitions():
    def trace(ttft, tokens, cached, text="x"):
        fields = {"input_tokens": tokens, "cached_tokens": cached, "output_tokens": 1, "text": text}
        return RequestTrace(1, 0, 1, [1 + ttft], 2, **fields)

    settings = ServeBenchSettings.create(dataset_name="agent", agent_turns=3, agent_system_len=8)
    whole = [trace(0.4, 10, None), trace(0.1, 20, 10), trace(0.2, 30, 20)]
    cut = [trace(0.2, 10, 8), RequestTrace(1, 0, 1, finished=2, failure="lost")]
    result = summarize_conversations([whole, cut], LoadPoint(), settings)
    figures = [(t["completed"], t["hit_rate"], t["median_ttft_ms"]) for t in result["turns"]]
    assert figures == [*map(pytest.approx, [(2, 0.4, 300), (1, 0.5, 100), (1, 2 / 3, 200)])]
    assert (result["hit_rate"], result["working_set_tokens"]) == (38 / 70, 31 + 11 - 8)
    assert (result["failed"], result["unsent_turns"]) == (1, 1)
    rows = [line.split()[:5] for line in describe(result, LoadPoint(), settings).splitlines()]
    assert ["1", "2", "10", "40.0%", "300.0"] in rows
    cut[0].text = "y"
    changed = summarize_conversations([whole, cut], LoadPoint(), settings)
    assert changed["answers_sha256"] != result["answers_sha256"]


def test_a_failure_ends_only_its_own_conversation(bench):
    def script(body):
        return refusal(500, "no") if len(server.bodies) == 1 else fill(body)

    with scripted(script) as server:
        result = bench(server.url, "--max-concurrency 1")
    assert (result["completed"], result["failed"], result["unsent_turns"]) == (6, 1, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--agent-turns 100", "but the context holds 200"),
        ("--num-prompts 4", "Drop --num-prompts"),
        ("--input-len 4", "--input-len is not for --dataset-name agent"),
        ("--dataset-name random", "needs --dataset-name agent"),
        ("--agent-conversations 4096 --agent-task-len 1M", "the limit is"),
    ],
)
def test_a_mistake_is_refused_before_any_request(bench, flags, message):
    with scripted(fill, context=200) as server:
        assert message in bench(server.url, flags, status=1)
    assert not server.bodies
