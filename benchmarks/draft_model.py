#!/usr/bin/env python3
"""Time chat answers from SmolLM2-1.7B over HTTP, with and without SmolLM2-135M as its drafter.

    draft_model.py [--drafts 4] [--chats 6] [--tokens 80] [--batches 1] [greedy sampled batch]

`greedy` and `sampled` ask one question at a time, at temperatures 0 and 0.8. `batch` asks 16 at
once, greedily. Both servers stay up and take turns, and the script stops if their texts differ.
Times include the prompts. It needs 9 GiB of memory.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import chain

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
BATCH_TOKENS = 24
SLICE = 0.5  # seconds

Answers = tuple[float, list[dict]]
"""The seconds that a server took, and its replies."""


def ask(server: Server, question: str, options: dict) -> dict:
    body = {"messages": [{"role": "user", "content": question}], **options}
    return call(server.port, "/v1/chat/completions", body)


def one_after_the_other(servers: list[Server], question: str, options: dict) -> list[Answers]:
    """The servers alternate in going first."""
    answers = {}
    for server in servers[:: -1 if options["seed"] % 2 else 1]:
        start = time.perf_counter()
        reply = ask(server, question, options)
        answers[server.port] = (time.perf_counter() - start, [reply])
    return [answers[server.port] for server in servers]


def in_slices(servers: list[Server], questions: list[str], options: dict) -> list[Answers]:
    """The servers take short turns at the same batch, so that drift slows both alike."""
    processes, seconds = [server.processes for server in servers], [0.0] * len(servers)
    for process in chain(*processes):
        process.suspend()
    with ThreadPoolExecutor(len(servers) * len(questions)) as pool:
        asked = [[pool.submit(ask, s, each, options) for each in questions] for s in servers]
        while busy := [n for n, own in enumerate(asked) if not all(f.done() for f in own)]:
            for number in busy:
                start = time.perf_counter()
                for process in processes[number]:
                    process.resume()
                wait(asked[number], SLICE)
                for process in processes[number]:
                    process.suspend()
                seconds[number] += time.perf_counter() - start
    for process in chain(*processes):
        process.resume()
    return [(spent, [f.result() for f in own]) for spent, own in zip(seconds, asked, strict=True)]


def table_row(name: str, rounds: list[list[Answers]]) -> str:
    for (_, plain), (_, drafted) in rounds:
        texts = [[reply["choices"][0]["message"] for reply in own] for own in (plain, drafted)]
        if texts[0] != texts[1]:
            raise SystemExit(f"Drafts changed the text:\n{texts[0]}\n{texts[1]}")
    usages = [reply["usage"] for _, (_, replies) in rounds for reply in replies]
    tokens = sum(usage["completion_tokens"] for usage in usages)
    without, with_drafts = (tokens / sum(each[side][0] for each in rounds) for side in (0, 1))
    ratios = [before / after for (before, _), (after, _) in rounds]
    counts = [usage.get("completion_tokens_details") or {} for usage in usages]
    accepted, rejected = (
        sum(each.get(f"{verdict}_prediction_tokens") or 0 for each in counts)
        for verdict in ("accepted", "rejected")
    )
    share = f"{accepted / made:.0%} of {made}" if (made := accepted + rejected) else "none made"
    speeds = f"{without:.1f} | {with_drafts:.1f} | {with_drafts / without:.2f}"
    return f"| `{name}` | {speeds} | {min(ratios):.2f} to {max(ratios):.2f} | {share} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--drafts", type=int, default=4)
    parser.add_argument("--quantization", help="of the drafter")
    parser.add_argument("--chats", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=80)
    parser.add_argument("--batches", type=int, default=1)
    parser.add_argument("workloads", nargs="*", default=["greedy", "sampled", "batch"])
    args = parser.parse_args()
    chats, batches = QUESTIONS[: args.chats], [QUESTIONS] * args.batches
    workloads: dict[str, tuple] = {
        "greedy": (one_after_the_other, chats, {"temperature": 0, "max_tokens": args.tokens}),
        "sampled": (one_after_the_other, chats, {"temperature": 0.8, "max_tokens": args.tokens}),
        "batch": (in_slices, batches, {"temperature": 0, "max_tokens": BATCH_TOKENS}),
    }
    drafter = {"model": MODEL, "quantization": args.quantization}
    config = json.dumps(drafter | {"num_speculative_tokens": args.drafts})
    flags = [args.model, "--max-model-len=1024", "--num-gpu-blocks-override=192"]
    with serve_core(flags) as plain, serve_core([*flags, f"--speculative-config={config}"]) as fast:
        print("| Workload | Without | With | Ratio | Range of the rounds | Drafts accepted |")
        print("|---|---|---|---|---|---|")
        for name in args.workloads:
            run, inputs, options = workloads[name]
            rounds = [
                run([plain, fast], each, options | {"seed": n, "cache_salt": f"{name} {n}"})
                for n, each in enumerate(inputs)
            ]
            print(table_row(name, rounds), flush=True)


if __name__ == "__main__":
    main()
