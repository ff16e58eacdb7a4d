#!/usr/bin/env python3
"""Time SmolLM2 over HTTP with and without n-gram drafts, in alternating rounds.

    speculation.py [--rounds 5] [--drafts 5]

`repeat` asks the model to repeat a passage from its prompt. `prose` samples free text, where few
drafts are right. Both servers stay up, and the one that is not being timed is idle.
"""

import argparse
import json
import random
import statistics
import time

from load import WORKLOADS, call, measure
from servers import serve_core

PASSAGE = (
    "The lighthouse on the northern cape was built in 1871, after two grain ships ran aground in a "
    "single winter. Its first keeper lived there for thirty years with his wife, four children and "
    "a goat. Every evening he climbed the ninety steps, trimmed the wick and wound the clockwork "
    "that turned the lens. Supplies came by boat once a month, when the weather allowed it. The "
    "light was electrified in 1936 and automated in 1988, and the cottage is now a small museum "
    "that opens from May to September."
)
CHATS = {
    "repeat": (f"Repeat this passage word for word:\n\n{PASSAGE}", {"temperature": 0}),
    "prose": ("Tell me a story.", {"temperature": 0.8, "ignore_eos": True}),
}


def rate(port: int, name: str, seed: int) -> float:
    random.seed(seed)  # so that both servers get the same prompts
    if name in WORKLOADS:
        return measure(port, WORKLOADS[name])
    content, options = CHATS[name]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 200, **options}
    start = time.perf_counter()
    reply = call(port, "/v1/chat/completions", body | {"seed": seed, "cache_salt": str(seed)})
    seconds = time.perf_counter() - start
    if name == "repeat" and PASSAGE not in reply["choices"][0]["message"]["content"]:
        raise SystemExit(f"The model did not repeat the passage: {reply['choices'][0]}")
    return reply["usage"]["completion_tokens"] / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--drafts", type=int, default=5)
    args = parser.parse_args()
    config = json.dumps({"method": "ngram", "num_speculative_tokens": args.drafts})
    with serve_core([]) as plain, serve_core(["--speculative-config", config]) as drafting:
        print("| Workload | Without | With | Ratio |\n|---|---|---|---|")
        for name in ("repeat", "prose", "single", "batch"):
            rounds = [
                [rate(s.port, name, seed) for s in (plain, drafting)] for seed in range(args.rounds)
            ]
            without, with_drafts = map(statistics.median, zip(*rounds, strict=True))
            ratio = statistics.median(after / before for before, after in rounds)
            print(f"| `{name}` | {without:.1f} | {with_drafts:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
