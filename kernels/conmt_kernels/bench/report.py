"""Format the results as ratios, a table and a plot."""

import json
from pathlib import Path
from typing import Any

Result = dict[str, Any]


def _compute_ratios(run: Result) -> tuple[float, str, float]:
    """Return the speedup over the fastest baseline, its name, and lower bound / time."""
    times = {name: entry["ms"] for name, entry in run["contenders"].items()}
    conmt_ms = next(iter(times.values()))
    baselines = [name for name in times if not name.startswith("conmt")] or list(times)
    baseline = min(baselines, key=times.__getitem__)
    return times[baseline] / conmt_ms, baseline, run["floor_ms"] / conmt_ms


def add_summary(result: Result, raised_malloc: Result | None) -> Result:
    """Return `result` with its ratios, each the worse of the two runs if there are two."""
    ratios = [_compute_ratios(run) for run in (result, raised_malloc) if run is not None]
    speedup, baseline, _ = min(ratios)
    summary = {"speedup": speedup, "best_peer": baseline, "floor_share": min(r[2] for r in ratios)}
    return result | summary | ({"raised_malloc": raised_malloc} if raised_malloc else {})


def _format_title(result: Result) -> str:
    return f"{result['op']} {result['size']} {result['dtype']}"


def format_table(results: list[Result]) -> str:
    lines = []
    for result in results:
        rerun = result.get("raised_malloc")
        lines += [
            f"{_format_title(result)}: {result['speedup']:.2f}x {result['best_peer']}, "
            f"{result['floor_share']:.0%} of the hardware limit",
            f"  {'':18}{'ms':>10}{'raised ms' if rerun else '':>11}{'peak MB':>10}{'error':>10}",
        ]
        for name, entry in result["contenders"].items():
            rerun_ms = f"{rerun['contenders'][name]['ms']:.3f}" if rerun else ""
            peak_mb = "" if entry["peak_bytes"] is None else f"{entry['peak_bytes'] / 1e6:.1f}"
            lines.append(
                f"  {name:18}{entry['ms']:10.3f}{rerun_ms:>11}{peak_mb:>10}{entry['error']:10.1e}"
            )
        rerun_ms = f"{rerun['floor_ms']:.3f}" if rerun else ""
        lines.append(f"  {'lower bound':18}{result['floor_ms']:10.3f}{rerun_ms:>11}\n")
    unavailable = {name: cause for result in results for name, cause in result["absent"].items()}
    return "\n".join(
        lines + [f"{name} did not run: {cause}" for name, cause in unavailable.items()]
    )


def format_text(results: list[Result], machine: str) -> str:
    return f"{machine}\n\n{format_table(results)}"


def format_json(results: list[Result], machine: str) -> str:
    return json.dumps({"machine": machine, "results": results}, indent=1)


def save_results(results: list[Result], machine: str, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "ops.json").write_text(format_json(results, machine) + "\n")
    (directory / "ops.txt").write_text(format_text(results, machine) + "\n")


def plot_results(results: list[Result], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    cases = list(dict.fromkeys(f"{r['op']}  {r['size']}" for r in results))
    dtypes = list(dict.fromkeys(r["dtype"] for r in results))
    figure = Figure(figsize=(8, 1.3 + 0.3 * len(cases)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(dtypes)
    for index, dtype in enumerate(dtypes):
        dtype_results = [result for result in results if result["dtype"] == dtype]
        y_positions = [
            cases.index(f"{r['op']}  {r['size']}") + (index + 0.5) * height - 0.4
            for r in dtype_results
        ]
        bars = axes.barh(
            y_positions, [result["speedup"] for result in dtype_results], height, label=dtype
        )
        axes.bar_label(bars, fmt="%.1f", fontsize=7, padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(cases)), cases, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="speedup over the fastest baseline", ylim=(len(cases) - 0.5, -0.5))
    figure.suptitle(machine, fontsize=9)
    axes.legend()
    figure.savefig(path, dpi=110)
