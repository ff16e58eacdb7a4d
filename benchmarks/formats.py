#!/usr/bin/env python3
"""Print a model's size, perplexity and speed in each format.

    formats.py [MODEL] [--rounds 3] [--tokens 4096]

To be timed in turn, so that drift affects all equally, every server stays up. That takes about
16 GiB with the default model. With `--rounds 0`, only one is up at a time.
"""

import argparse
from contextlib import ExitStack

from compare import over_http, report, time_in_turn
from quality import perplexity, text_windows
from servers import MODEL, serve_core

FORMATS = [
    "",
    *(
        f"-q {name}{head}"
        for name in ("int8", "fp8", "int4", "nvfp4", "mxfp4")
        for head in ("", " --quantize-head")
    ),
    *(f"-q fp{bits}" for bits in range(7, 1, -1)),
    *(f"-q deepspeedfp --deepspeed-fp-bits {bits}" for bits in (12, 8, 6, 4)),
    "--kv-cache-dtype fp8",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3, help="0 measures only perplexity")
    parser.add_argument("--tokens", type=int, default=4096, help="how many to score")
    args = parser.parse_args()
    windows, engines = text_windows(args.model, args.tokens), []
    workloads = ["single"] if args.rounds else []
    with ExitStack() as stack:
        for flags in FORMATS:
            server = stack.enter_context(serve_core([args.model, *flags.split()]))
            engines.append(engine := over_http(f"Core `{flags}`" if flags else "Core", server))
            engine.perplexity = perplexity(engine.logprobs, windows)
            if not workloads:
                stack.close()
        time_in_turn(engines, workloads, args.rounds)
    report([engines], workloads)


if __name__ == "__main__":
    main()
