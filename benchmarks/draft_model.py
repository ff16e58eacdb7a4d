#!/usr/bin/env python3
"""Time chat answers from SmolLM2-1.7B over HTTP, with and without SmolLM2-135M as its drafter.

    draft_model.py [--drafts 4] [--chats 6] [--tokens 80] [--batches 2] [greedy sampled batch]

`greedy` and `sampled` ask one question at a time, at temperatures 0 and 0.8. `batch` asks 16 at
once, greedily. Both servers stay up and take turns, and the script stops if their texts differ.
Times include the prompts. It needs 9 GiB of memory.
"""

import argparse
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from load import call
from servers import MODEL, Server, serve_core

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Write a short email asking my landlord to fix the heating.",
    "A train covers 180 km in 2.5 hours. What is its average speed? Show your steps.",
    "Tell me a story about a lighthouse keeper.",
    "What should I see on a weekend in Rome?",
    "Explain the difference between TCP and UDP.",
    "How do I make a good omelette?",
    "What caused the First World War?",
    "Give me tips for a job interview.",
    "How does a vaccine work?",
    "Write a poem about autumn.",
    "What is compound interest?",
    "How do I undo my last git commit?",
    "Compare cats and dogs as pets.",
    "Summarise the plot of Hamlet.",
]
BATCH_TOKENS = 32
_VERDICTS = ("accepted", "rejected")


def ask(server: Server, questions: list[str], options: dict, totals: Counter) -> list[str]:
    """Ask them all at once, and add the time and the counts of tokens to `totals`."""

    def answer(question: str) -> dict:
        body = {"messages": [{"role": "user", "content": question}], **options}
        return call(server.port, "/v1/chat/completions", body)

    with ThreadPoolExecutor(len(questions)) as pool:
        start = time.perf_counter()
        replies = list(pool.map(answer, questions))
        totals["seconds"] += time.perf_counter() - start
    for reply in replies:
        totals["tokens"] += reply["usage"]["completion_tokens"]
        drafts = reply["usage"].get("completion_tokens_details") or {}
        totals.update({key: drafts.get(f"{key}_prediction_tokens") or 0 for key in _VERDICTS})
    return [reply["choices"][0]["message"]["content"] for reply in replies]


def compare(servers: list[Server], name: str, rounds: list[list[str]], options: dict) -> str:
    """Return the workload's row of the table. The servers alternate in going first."""
    totals: list[Counter] = [Counter(), Counter()]
    ratios = []
    for number, questions in enumerate(rounds):
        own = options | {"seed": number, "cache_salt": f"{name} {number}"}
        times = [Counter(), Counter()]
        order = (1, 0) if number % 2 else (0, 1)
        first, second = (ask(servers[n], questions, own, times[n]) for n in order)
        if first != second:
            raise SystemExit(f"Drafts changed the text:\n{first}\n{second}")
        ratios.append(times[0]["seconds"] / times[1]["seconds"])
        totals = [total + each for total, each in zip(totals, times, strict=True)]
    plain, drafting = (each["tokens"] / each["seconds"] for each in totals)
    accepted, rejected = (totals[1][key] for key in _VERDICTS)
    drafted = accepted + rejected
    share = f"{accepted / drafted:.0%} of {drafted}" if drafted else "none made"
    speeds = f"{plain:.1f} | {drafting:.1f} | {drafting / plain:.2f}"
    return f"| `{name}` | {speeds} | {min(ratios):.2f} to {max(ratios):.2f} | {share} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--drafts", type=int, default=4)
    parser.add_argument("--quantization", help="of the drafter")
    parser.add_argument("--chats", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=80)
    parser.add_argument("--batches", type=int, default=2)
    parser.add_argument("workloads", nargs="*", default=["greedy", "sampled", "batch"])
    args = parser.parse_args()
    singly = [[question] for question in QUESTIONS[: args.chats]]
    workloads = {
        "greedy": (singly, {"temperature": 0, "max_tokens": args.tokens}),
        "sampled": (singly, {"temperature": 0.8, "max_tokens": args.tokens}),
        "batch": ([QUESTIONS] * args.batches, {"temperature": 0, "max_tokens": BATCH_TOKENS}),
    }
    drafter = {"model": MODEL, "quantization": args.quantization}
    config = json.dumps(drafter | {"num_speculative_tokens": args.drafts})
    flags = [args.model, "--max-model-len=1024", "--num-gpu-blocks-override=192"]
    with serve_core(flags) as plain, serve_core([*flags, f"--speculative-config={config}"]) as fast:
        print("| Workload | Without | With | Ratio | Range of the rounds | Drafts accepted |")
        print("|---|---|---|---|---|---|")
        for name in args.workloads:
            print(compare([plain, fast], name, *workloads[name]), flush=True)


if __name__ == "__main__":
    main()
