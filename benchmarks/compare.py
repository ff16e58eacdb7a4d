#!/usr/bin/env python3
"""Time Core over HTTP against llama.cpp and vLLM, and print the table of docs/performance.md.

    compare.py [--peers PYTHON ...] [--rounds 3] [--dtype bfloat16] [--plot FILE]

Each PYTHON is an interpreter, and whichever of the peers it has is used. Every engine stays loaded,
and they take turns at each workload, so that drift in the machine's speed affects all equally.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ceilings import Machine, ceiling, measure_machine
from huggingface_hub import hf_hub_download
from load import WORKLOADS, measure
from servers import MODEL, VLLM_CACHE_GIB, Server, serve_core, serve_vllm


class Comparison(NamedTuple):
    """One weight format: the peers to time it against, and the target ratio for each workload."""

    format: str
    bits: float
    peers: tuple[str, ...]
    targets: dict[str, float]


COMPARISONS = [
    Comparison(
        "",
        16,
        ("llama.cpp F16", "vLLM"),
        {"single": 1.3, "prefill": 1.1, "batch": 1.4, "shared": 1.5},
    ),
    Comparison("fp8", 8, ("llama.cpp Q8_0",), {"single": 1.2, "batch": 1.2}),
    Comparison("mxfp4", 4.25, ("llama.cpp Q4_0",), {"single": 1.2, "batch": 1.2}),
]


class Row(NamedTuple):
    """One line of the printed table."""

    name: str
    rates: dict[str, float]
    """Tokens a second by engine, with Core first."""
    ceiling: float
    target: float


def python_with(module: str, pythons: list[str]) -> str | None:
    """Return the first of the interpreters that has the module."""
    probe = f"import importlib.util as u; raise SystemExit(not u.find_spec({module!r}))"
    return next((p for p in pythons if not subprocess.call([p, "-c", probe])), None)


def over_http(server: Server, workload: str) -> float:
    with server.running():
        return measure(server.port, WORKLOADS[workload])


@contextmanager
def llamacpp(python: str, kind: str) -> Iterator[Callable[[str], float]]:
    command = [python, Path(__file__).with_name("llamacpp.py"), kind]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as peer:

        def rate(workload: str) -> float:
            print(workload, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        rate("prefill")  # waits until it has loaded, and warms it
        yield rate


def run_rounds(args: argparse.Namespace) -> tuple[dict, dict[str, tuple[float, float]], Machine]:
    """Return the median rates, each server's start-up seconds and MiB, and the machine's limits."""
    engines, starts, rates, machines = {}, {}, defaultdict(list), []
    with ExitStack() as stack:

        def add_server(name: str, server: Server, cache_gib: int = 0) -> None:
            with server.running():
                starts[name] = (server.seconds, server.resident() / 2**20 - 1024 * cache_gib)
            print(f"{name} is ready in {server.seconds:.1f} s.", file=sys.stderr)
            engines[name] = partial(over_http, server)

        # Core's cache is not resident until it is used, so nothing is subtracted for it.
        for each in COMPARISONS:
            flags = ["-q", each.format, "--quantize-head"] if each.format else []
            flags += [f"--dtype={args.dtype}"] if args.dtype else []
            add_server(f"Core {each.format}".strip(), stack.enter_context(serve_core(flags)))
        if python := python_with("vllm", args.peers):
            server = stack.enter_context(serve_vllm(python, args.dtype or "float32"))
            add_server("vLLM", server, VLLM_CACHE_GIB)
        if python := python_with("llama_cpp", args.peers):
            for kind in ("F16", "Q8_0", "Q4_0"):
                engines[f"llama.cpp {kind}"] = stack.enter_context(llamacpp(python, kind))

        for _ in range(args.rounds):
            machines.append(measure_machine())
            for each in COMPARISONS:
                for workload in each.targets:
                    for name in (f"Core {each.format}".strip(), *each.peers):
                        if name in engines:
                            rates[name, workload].append(rate := engines[name](workload))
                            print(f"{name}, {workload}: {rate:.0f}", file=sys.stderr)
    medians = {key: statistics.median(values) for key, values in rates.items()}
    return medians, starts, Machine(*map(statistics.median, zip(*machines, strict=True)))


def tabulate(rates: dict, machine: Machine) -> Iterator[Row]:
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    for each in COMPARISONS:
        for workload, target in each.targets.items():
            ours = {"Core": rates[f"Core {each.format}".strip(), workload]}
            theirs = {r: rates[r, workload] for r in each.peers if (r, workload) in rates}
            limit = ceiling(machine, config, each.bits, WORKLOADS[workload])
            yield Row(f"{workload} {each.format}".strip(), ours | theirs, limit, target)


def report(rows: list[Row], starts: dict[str, tuple[float, float]]) -> None:
    print("| Workload | Core | llama.cpp | vLLM | Ceiling | Ratio | Target |\n" + "|---" * 7 + "|")
    for name, rates, limit, target in rows:
        cells = {key.split()[0]: f"{rate:.0f} ({rate / limit:.0%})" for key, rate in rates.items()}
        ours, *theirs = rates.values()
        ratio = f"{ours / max(theirs):.2f}" if theirs else "-"
        figures = " | ".join(cells.get(engine, "-") for engine in ("Core", "llama.cpp", "vLLM"))
        print(f"| `{name}` | {figures} | {limit:.0f} | {ratio} | {target} |")
    for i, (name, digits, target) in enumerate(
        [("seconds to ready", 1, 0.07), ("MiB idle", 0, 0.4)]
    ):
        ours, theirs = starts["Core"][i], starts["vLLM"][i] if "vLLM" in starts else None
        against = f"{theirs:.0f} | - | {ours / theirs:.3f}" if theirs else "- | - | -"
        print(f"| {name} | {ours:.{digits}f} | - | {against} | {target} |")


def plot(rows: list[Row], path: str) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    colours = {"Core": "#0072b2", "llama.cpp": "#e69f00", "vLLM": "#999999"}
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes, legend = figure.subplots(), {}
    for i, row in enumerate(rows):
        for j, (name, rate) in enumerate(row.rates.items()):
            engine, at = name.split()[0], i + 0.28 * (j - (len(row.rates) - 1) / 2)
            legend[engine] = axes.bar(at, 100 * rate / row.ceiling, 0.26, color=colours[engine])
            axes.bar_label(legend[engine], [f"{rate:.0f}"], fontsize=8)
    axes.set_xticks(range(len(rows)), [row.name.replace(" ", "\n") for row in rows])
    axes.set(ylabel="% of the ceiling", title="SmolLM2-135M-Instruct; labels are tokens a second")
    axes.set_ylim(0, max(100, axes.get_ylim()[1]))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside right center", frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", nargs="+", default=[sys.executable], metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", choices=["bfloat16"], help="for Core and vLLM alike")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    hf_hub_download(MODEL, "model.safetensors")  # starts are timed with the model on disk
    rates, starts, machine = run_rounds(args)
    print(f"{machine.read_gb_s} GB/s and {machine.gflop_s} GFLOP/s; {args.rounds} rounds.\n")
    report(rows := list(tabulate(rates, machine)), starts)
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
