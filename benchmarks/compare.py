#!/usr/bin/env python3
"""Compare Core's speed and perplexity with llama.cpp's and vLLM's, for docs/performance.md.

    compare.py [MODEL] [--gguf NAME-F16.gguf] [--peers PYTHON ...] [--perplexities FILE]

Each PYTHON is an interpreter, and whichever of the peers it has is used. The GGUF file is from
llama.cpp's converter. Its quantiser makes the other types beside it, and both engines serve those
very files. The engines of one type stay loaded and take turns at each workload, so that drift in
the machine's speed affects all equally.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ceilings import ceiling, measure_machine
from load import WORKLOADS, measure
from quality import perplexity, served_logprobs, text_windows, weight_mib
from servers import VLLM_CACHE_GIB, Server, serve_core, serve_vllm

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RECIPES = {"Q4_K_M": "-q int4 --quantize-head", "Q8_0": "-q int8 --quantize-head", "F16": ""}
"""Each GGUF type, with the flags that give Core weights of that size from MODEL."""


@dataclass
class Engine:
    """One engine with one set of weights, and what has been measured of it."""

    name: str
    rate: Callable[[str], float]
    """Runs a workload, and returns tokens a second."""
    logprobs: Callable[[list[int]], list[float]]
    weights_mib: float | None = None
    start: tuple[float, float] | None = None
    """For a server, the seconds until it was ready and its resident MiB, less the cache."""
    perplexity: float | None = None
    rates: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def peer(self) -> bool:
        return not self.name.startswith("Core")

    def median(self, workload: str) -> float:
        return statistics.median(self.rates[workload])


def python_with(module: str, pythons: list[str]) -> str | None:
    """Return the first of the interpreters that has the module."""
    probe = f"import importlib.util as u; raise SystemExit(not u.find_spec({module!r}))"
    return next((p for p in pythons if not subprocess.call([p, "-c", probe])), None)


def over_http(name: str, server: Server) -> Engine:
    def rate(workload: str) -> float:
        with server.running():
            return measure(server.port, WORKLOADS[workload])

    def logprobs(window: list[int]) -> list[float]:
        with server.running():
            return served_logprobs(server, window)

    engine = Engine(name, rate, logprobs)
    with server.running():  # Core's cache is not resident until it is used
        cache_mib = 1024 * VLLM_CACHE_GIB if engine.peer else 0
        engine.start = (server.seconds, server.resident() / 2**20 - cache_mib)
    engine.weights_mib = None if engine.peer else weight_mib(server)
    return engine


@contextmanager
def llamacpp(python: str, file: Path, source: Path, kind: str) -> Iterator[Engine]:
    command = [python, Path(__file__).with_name("llamacpp.py"), file, "--quantize", source, kind]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as peer:

        def ask(request: str | list[int]) -> Any:
            print(json.dumps(request), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline() or sys.exit("llama.cpp has stopped."))

        ask(list(range(100, 116)))  # waits until it has loaded, and warms it
        yield Engine(f"llama.cpp {kind}", ask, ask, file.stat().st_size / 2**20)


def start_engines(stack: ExitStack, kind: str, args: argparse.Namespace) -> list[Engine]:
    """Start every engine that has weights of about this type's size."""
    engines, dtype = [], [f"--dtype={args.dtype}"] if args.dtype else []

    def add_core(name: str, *flags: str) -> None:
        server = stack.enter_context(serve_core([*flags, *dtype]))
        engines.append(over_http(f"Core {name}".strip(), server))

    if args.gguf:
        file = args.gguf.with_name(f"{args.gguf.name[: -len('F16.gguf')]}{kind}.gguf")
        file = args.gguf if kind == "F16" else file
        python = python_with("llama_cpp", args.peers) or sys.exit("No peer has llama_cpp.")
        engines.append(stack.enter_context(llamacpp(python, file, args.gguf, kind)))
        if kind != "F16":
            add_core(kind, str(file))
    add_core(RECIPES[kind] and f"`{RECIPES[kind]}`", args.model, *RECIPES[kind].split())
    if kind == "F16" and (python := python_with("vllm", args.peers)):
        server = stack.enter_context(serve_vllm(python, args.model, args.dtype or "float32"))
        engines.append(over_http("vLLM", server))
    return engines


def score(engines: list[Engine], windows: list[list[int]], args: argparse.Namespace) -> None:
    """Set each engine's perplexity. One that is in the file of --perplexities is not measured."""
    file = args.perplexities
    for engine in engines:
        known = json.loads(file.read_text()) if file and file.exists() else {}
        key = f"{engine.name}: {args.model}, {args.tokens} tokens, dtype {args.dtype or 'auto'}"
        if key not in known:
            known[key] = perplexity(engine.logprobs, windows)
        if file:
            file.write_text(json.dumps(known, indent=2))
        engine.perplexity = known[key]
        print(f"{engine.name}, perplexity: {engine.perplexity:.4f}", file=sys.stderr)


def time_in_turn(engines: list[Engine], workloads: list[str], rounds: int) -> None:
    for workload in workloads * rounds:
        for engine in engines:
            engine.rates[workload].append(rate := engine.rate(workload))
            print(f"{engine.name}, {workload}: {rate:.1f}", file=sys.stderr)


def report(groups: list[list[Engine]], workloads: list[str]) -> None:
    """Print a row for each engine. A ratio is to the fastest peer of its group."""
    titles = ["Engine", "Weights, MiB", "Perplexity", *(f"`{each}`" for each in workloads)]
    print(f"| {' | '.join([*titles, 'Ready, s', 'Idle MiB'])} |\n{'|---' * (len(titles) + 2)}|")
    for engines in groups:
        peers = [engine for engine in engines if engine.peer]
        for engine in engines:
            size = f"{engine.weights_mib:,.0f}" if engine.weights_mib else ""
            cells = [engine.name, size, f"{engine.perplexity:.3f}"]
            for workload in workloads:
                cells.append(f"{engine.median(workload):.1f}")
                if peers and not engine.peer:
                    fastest = max(peer.median(workload) for peer in peers)
                    cells[-1] += f" ({engine.median(workload) / fastest:.2f}×)"  # noqa: RUF001
            cells += [f"{each:,.0f}" for each in engine.start] if engine.start else ["", ""]
            print(f"| {' | '.join(cells)} |")


def report_ceilings(model: str, workloads: list[str]) -> None:
    from transformers import AutoConfig

    machine, config = measure_machine(), AutoConfig.from_pretrained(model).to_dict()
    limits = (f"`{each}` {ceiling(machine, config, 16, WORKLOADS[each]):.1f}" for each in workloads)
    print(f"\nAt {machine.read_gb_s} GB/s and {machine.gflop_s} fp32 GFLOP/s, ", end="")
    print(f"the ceilings for 16-bit weights are {', '.join(limits)}.")


def plot(engines: list[Engine], workloads: list[str], title: str, path: str) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    colours = {"Core": "#0072b2", "llama.cpp": "#e69f00", "vLLM": "#999999"}
    names = [f"{each.name.replace('`', '')} ({each.perplexity:.2f})" for each in engines]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    (panels,) = figure.subplots(1, len(workloads), sharey=True, squeeze=False)
    for axes, workload in zip(panels, workloads, strict=True):
        rates = [engine.median(workload) for engine in engines]
        bars = axes.barh(names, rates, color=[colours[name.split()[0]] for name in names])
        axes.bar_label(bars, fmt="%.0f", fontsize=8, padding=2)
        axes.set(title=workload, xlabel="tokens a second")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(f"{title}, with each engine's perplexity")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", nargs="?", default=MODEL)
    add("--gguf", type=Path, metavar="NAME-F16.gguf", help="without it, llama.cpp is not run")
    add("--peers", nargs="+", default=[sys.executable], metavar="PYTHON")
    add("--types", nargs="+", default=list(RECIPES), choices=RECIPES)
    add("--workloads", nargs="+", default=["decode", "prompt", "eight"], choices=WORKLOADS)
    add("--rounds", type=int, default=3, help="0 measures only perplexity")
    add("--tokens", type=int, default=8192, help="how many to score for perplexity")
    add("--perplexities", type=Path, metavar="FILE", help="keeps them from one run to the next")
    add("--dtype", choices=["bfloat16", "float32"], help="for Core and vLLM alike")
    add("--plot", metavar="FILE")
    args = parser.parse_args()
    if args.gguf and not (args.gguf.is_file() and args.gguf.name.upper().endswith("F16.GGUF")):
        parser.error(f"--gguf needs a file whose name ends in F16.gguf, not {args.gguf}")

    windows, groups = text_windows(args.model, args.tokens), []
    workloads = args.workloads if args.rounds else []
    for kind in args.types:
        with ExitStack() as stack:
            groups.append(engines := start_engines(stack, kind, args))
            time_in_turn(engines, workloads, args.rounds)
            score(engines, windows, args)
    print(f"{args.model}: perplexity over {args.tokens} tokens, and tokens a second.\n")
    report(groups, workloads)
    if workloads and "F16" in args.types:
        report_ceilings(args.model, workloads)
    if workloads and args.plot:
        plot([engine for group in groups for engine in group], workloads, args.model, args.plot)


if __name__ == "__main__":
    main()
