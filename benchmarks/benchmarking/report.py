"""Shows what run_benchmark.py wrote as JSON: in a table, and in plots."""

from pathlib import Path
from typing import Any

Report = dict[str, Any]


def table(report: Report) -> str:
    """In Markdown."""
    columns = {name: _cells(each, report) for name, each in report["engines"].items()}
    headings = max(columns.values(), key=len)
    rows = [["", *headings], ["---"] * (1 + len(headings))]
    rows += [[name, *(cells.get(each, "") for each in headings)] for name, cells in columns.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cells(engine: dict[str, Any], report: Report) -> dict[str, str]:
    reference = next(iter(report["engines"].values()))["tokens"]
    same = sum(a == b for a, b in zip(engine["tokens"], reference, strict=True))
    rates = engine["tokens_per_second"].items()
    return {
        "Start, s": f"{engine['start_seconds']:.2f}",
        "First token, ms": f"{engine['first_token_ms']:.2f}",
        "Step, ms": f"{engine['step_ms']:.3f}",
        **{f"Tokens/s at {batch}": f"{rate:,.0f}" for batch, rate in rates},
        "GPU, MB": f"{engine['gpu_bytes'] / 1e6:,.0f}" if engine["gpu_bytes"] else "",
        "Host, MB": f"{engine['host_bytes'] / 1e6:,.0f}",
        "Tokens as in the first row": f"{same} of {len(reference)}",
    }


def save_plots(report: Report, folder: Path) -> None:
    from matplotlib.figure import Figure

    engines = report["engines"]
    title = f"{Path(report['model']).name} on {report['gpu'] or report['cpu']}"

    speed = Figure((11, 4), layout="constrained")
    left, right = speed.subplots(1, 2)
    _plot_lines(left, engines, "ms_per_token", "Tokens generated", "ms per token, lower is better")
    _plot_lines(right, engines, "tokens_per_second", "Batch", "Tokens per second, higher is better")
    speed.legend(*left.get_legend_handles_labels(), loc="outside right center", frameon=False)

    costs = Figure((11, 4), layout="constrained")
    memory, of_what = ("gpu_bytes", "GPU") if report["gpu"] else ("host_bytes", "Host")
    first_token, start, size = costs.subplots(1, 3, sharey=True)
    _plot_bars(first_token, engines, "first_token_ms", 1, "First token, ms")
    _plot_bars(start, engines, "start_seconds", 1, "Process start to first token, s")
    _plot_bars(size, engines, memory, 1e9, f"{of_what} memory, GB")
    first_token.invert_yaxis()

    for name, figure in {"speed": speed, "costs": costs}.items():
        figure.suptitle(title)
        figure.savefig(folder / f"{name}.png", dpi=90)


def _plot_lines(axes: Any, engines: dict[str, Any], key: str, across: str, up: str) -> None:
    from matplotlib.ticker import LogLocator

    for name, engine in engines.items():
        places = [int(place) for place in engine[key]]
        style = "o-" if name.startswith("warpfuse") else "s--"
        axes.loglog(places, list(engine[key].values()), style, markersize=4, label=name)
    ticks = sorted({int(place) for engine in engines.values() for place in engine[key]})
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.set(xlabel=across, ylabel=up)
    axes.grid(alpha=0.3)


def _plot_bars(axes: Any, engines: dict[str, Any], key: str, unit: float, label: str) -> None:
    values = [(engine[key] or 0) / unit for engine in engines.values()]
    bars = axes.barh(list(engines), values, color=[f"C{i}" for i in range(len(values))])
    axes.bar_label(bars, [f"{value:.3g}" if value else "" for value in values], padding=3)
    axes.margins(x=0.2)
    axes.set_xlabel(label)
