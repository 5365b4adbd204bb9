"""Shows what run_benchmark.py wrote as JSON: in a table, and in plots."""

from pathlib import Path
from typing import Any

from benchmarking.headline import AGENTS, FIRST_TOKEN, Row, step_of

Report = dict[str, Any]

COLOURS = {"warpfuse": "C0", "vLLM": "C1", "llama.cpp": "C7"}


def table(report: Report) -> str:
    rows = {name: _cells(each, report) for name, each in report["engines"].items()}
    fullest = max(rows.values(), key=len)
    return _markdown(list(fullest), rows)


def headline_tables(report: Report) -> str:
    """One for each figure, with a row for each shape and a column for each engine."""
    titles = {step_of(n): f"Step at batch {n}, ms" for n in sorted(report["batches"])}
    titles |= {FIRST_TOKEN: "First token of 2,048, ms", AGENTS: "Agents, s"}
    tables = []
    for figure, title in titles.items():
        if values := _values(report, figure):
            rows = {
                row: {name: _digits(each[name]) for name in each} for row, each in values.items()
            }
            tables.append(_markdown(_engines(values), rows, title))
    return "\n\n".join(tables)


def _values(report: Report, figure: str) -> dict[str, dict[str, float]]:
    """By row and engine."""
    rows = {
        row: {name: figures[figure] for name, figures in engines.items() if figure in figures}
        for row, engines in report["rows"].items()
    }
    return {row: values for row, values in rows.items() if values}


def _engines(values: dict[str, dict[str, float]]) -> list[str]:
    return [name for name in COLOURS if any(name in each for each in values.values())]


def _digits(value: float) -> str:
    return f"{value:#.3g}" if value < 99.95 else f"{value:,.0f}"


def _markdown(headings: list[str], rows: dict[str, dict[str, str]], corner: str = "") -> str:
    lines = [[corner, *headings], ["---"] * (1 + len(headings))]
    lines += [[name, *(cells.get(each, "") for each in headings)] for name, cells in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(engine: dict[str, Any], report: Report) -> dict[str, str]:
    reference = next(iter(report["engines"].values()))["tokens"]
    # This says little on random weights, whose best tokens are near ties.
    same = sum(a == b for a, b in zip(engine["tokens"], reference, strict=True))
    rates = engine["tokens_per_second"].items()
    return {
        "Start, s": f"{engine['start_seconds']:.2f}",
        "First token, ms": f"{engine['first_token_ms']:.2f}",
        **{f"Step at {batch}, ms": f"{ms:.3f}" for batch, ms in engine["step_ms"].items()},
        **{f"Tokens/s at {batch}": f"{rate:,.0f}" for batch, rate in rates},
        **({"Agents, s": f"{engine[AGENTS]:.2f}"} if engine[AGENTS] else {}),
        "GPU, MB": f"{engine['gpu_bytes'] / 1e6:,.0f}" if engine["gpu_bytes"] else "",
        "Host, MB": f"{engine['host_bytes'] / 1e6:,.0f}" if engine["host_bytes"] else "",
        "Tokens as in the first row": f"{same} of {len(reference)}",
    }


def save_headline_plot(report: Report, folder: Path) -> None:
    """Of each shape's last row, at the smallest batch."""
    from matplotlib.figure import Figure

    batch = min(report["batches"])
    values = _values(report, step_of(batch))
    rows = list({Row(*row.split(":")).shape: row for row in values}.values())
    engines = _engines({row: values[row] for row in rows})
    if not engines:
        return
    figure = Figure((11, 4), layout="constrained")
    axes, width = figure.subplots(), 0.84 / len(engines)
    for index, name in enumerate(engines):
        offset = (index - (len(engines) - 1) / 2) * width
        ms = {x + offset: values[row][name] for x, row in enumerate(rows) if name in values[row]}
        bars = axes.bar(list(ms), list(ms.values()), width, color=COLOURS[name], label=name)
        axes.bar_label(bars, list(map(_digits, ms.values())), padding=2, fontsize=8)
    axes.set_xticks(range(len(rows)), [row.replace(":", "\n") for row in rows], fontsize=8)
    axes.set_ylabel("ms per token, lower is better")
    axes.set_title(f"Batch {batch} on {report['gpu'] or report['cpu']}, random weights")
    axes.margins(x=0.01, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(folder / "headline.png", dpi=90)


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
