"""Plots latency against throughput for a sweep."""

from importlib.util import find_spec
from pathlib import Path

from core.errors import StartupError, printable
from core_api.clients.bench.load_generator import LoadPoint
from core_api.clients.bench.results import Result, writing
from core_api.clients.bench.settings import ServeBenchSettings
from core_api.clients.bench.summary import TITLES, percentiles


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise StartupError(f"--plot takes a .png, .svg or .pdf file, not {path}.")
    if not find_spec("matplotlib"):
        raise StartupError("--plot needs matplotlib, the `plot` extra: pip install matplotlib")


def draw(path: Path, points: dict[LoadPoint, Result], settings: ServeBenchSettings) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 4.8), layout="constrained")
    model = printable(next(iter(points.values()))["model_id"])
    curves, swept = _curves(points)
    figure.suptitle(f"{model}: latency against throughput, by {swept}", parse_math=False)
    styles = {[*percentiles(settings)][-1]: "^--", "median": "o-"}
    for axes, metric in zip(figure.subplots(1, 3), ("ttft", "tpot", "e2el"), strict=True):
        for index, (title, curve) in enumerate(curves.items()):
            xs = [result["output_throughput"] for result in curve.values()]
            for name, style in styles.items():
                ys = [result[f"{name}_{metric}_ms"] for result in curve.values()]
                axes.plot(xs, ys, style, color=f"C{index}", label=f"{name}{title}")
            for place, (label, result) in enumerate(curve.items()):
                if (y := result[f"median_{metric}_ms"]) is not None:
                    label += f" ({result['failed']} failed)" if result["failed"] else ""
                    # Labels alternate sides, since a saturated server's points crowd together.
                    side = (-12, 6) if place % 2 else (6, -11)
                    axes.annotate(
                        label, (xs[place], y), side, textcoords="offset points", color=f"C{index}"
                    )
        axes.set(title=TITLES[metric], xlabel="Output tokens/s", ylabel="Milliseconds")
        axes.set_xlim(0, axes.get_xlim()[1] * 1.1)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    with writing(path):
        figure.savefig(path, dpi=120)


def _curves(points: dict[LoadPoint, Result]) -> tuple[dict[str, dict[str, Result]], str]:
    """Return each curve's points by label, and the name of the quantity that was swept."""
    by_rate = len({load.rate for load in points}) > 1 or not any(p.concurrency for p in points)
    curves: dict[str, dict[str, Result]] = {}
    for load in sorted(points, key=lambda load: (load.concurrency or 0, load.rate)):
        title = f", {load.concurrency} at once" if by_rate and load.concurrency else ""
        label = f"{load.rate:g}" if by_rate else str(load.concurrency)
        curves.setdefault(title, {})[label] = points[load]
    return curves, "requests sent per second" if by_rate else "concurrency"
