"""Makes Markdown tables and a plot of run.py's results: `report.py RESULTS.jsonl [PLOT.png]`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

# title: the workload, the conmt implementation, and the name prefixes of its baselines
COMPARISONS = {
    "Plain training, best precision": ("training", "conmt bf16", ("Eole", "Sockeye")),
    "Plain training, fp32": ("training", "conmt fp32", ("Eole fp32", "Sockeye")),
    "CAML step": ("caml", "conmt bf16", ("PyTorch",)),
    "CAML step, fp32": ("caml", "conmt fp32", ("PyTorch fp32",)),
    "CAML step, fine-tuning T5": ("fine-tuning", "conmt bf16", ("PyTorch",)),
    "CAML step, fine-tuning T5, fp32": ("fine-tuning", "conmt fp32", ("PyTorch fp32",)),
    "Beam 5, batched, on Transformers": ("batched", "conmt fp32", ("Transformers",)),
    "Beam 5, single, on Transformers": ("single", "conmt fp32", ("Transformers",)),
    "Beam 5, batched, fp32, on CTranslate2": ("batched", "conmt fp32", ("CTranslate2 fp32",)),
    "Beam 5, single, fp32, on CTranslate2": ("single", "conmt fp32", ("CTranslate2 fp32",)),
    "T5, beam 5, batched, on Transformers": ("t5-batched", "conmt fp32", ("Transformers",)),
    "T5, beam 5, single, on Transformers": ("t5-single", "conmt fp32", ("Transformers",)),
}
for subject in ("conmt cuda", "conmt triton"):
    COMPARISONS |= {
        f"Plain training, {subject} on PyTorch": ("training", subject, ("PyTorch",)),
        f"Plain training, {subject} on Eole": ("training", subject, ("Eole",)),
        f"CAML step, {subject}": ("caml", subject, ("PyTorch",)),
        f"Beam 5, batched, {subject}": ("batched", subject, ("Transformers",)),
        f"Beam 5, single, {subject}": ("single", subject, ("Transformers",)),
    }


def format_cell(result):
    if result is None:
        return "not run"
    if "failed" in result:
        return "failed"
    fraction = f", {result['product_share']:.0%}" if "product_share" in result else ""
    return f"{result['tokens_per_second']:,} ({result['peak_mb'] / 1000:.1f} GB{fraction})"


def format_row(cells):
    return f"| {' | '.join(cells)} |"


def format_table(cases):
    names = dict.fromkeys(name for case in cases for name in case["contenders"])
    lines = [[cases[0]["work"], *map(format_setting, cases)]]
    lines += [["---"] * len(lines[0])]
    lines += [
        [name, *(format_cell(case["contenders"].get(name)) for case in cases)] for name in names
    ]
    return "\n".join(map(format_row, lines))


def format_setting(case):
    return f"{case['arch']}, {case['corpus']}"


def get_speeds(case):
    results = case["contenders"].items()
    return {name: r["tokens_per_second"] for name, r in results if "failed" not in r}


def compute_default_step_costs(cases):
    """Yield the time of a default CAML step relative to a baseline step."""
    for case in cases:
        speeds = get_speeds(case)
        for name in speeds:
            baseline = name.replace("default step", "plain step")
            if baseline != name and baseline in speeds:
                yield (
                    f"{name}, in plain steps",
                    format_setting(case),
                    speeds[baseline] / speeds[name],
                )


def compute_speedups(cases):
    for title, (workload, subject, baseline_prefixes) in COMPARISONS.items():
        for case in (case for case in cases if case["work"] == workload):
            speeds = get_speeds(case)
            baseline_speeds = [
                speed for name, speed in speeds.items() if name.startswith(baseline_prefixes)
            ]
            if subject in speeds and baseline_speeds:
                yield title, format_setting(case), speeds[subject] / max(baseline_speeds)


def plot_speedups(ratios, path):
    titles, settings = (
        list(dict.fromkeys(column)) for column in list(zip(*ratios, strict=True))[:2]
    )
    figure = Figure(figsize=(8, 1 + 0.65 * len(titles)), layout="constrained")
    axes, height = figure.subplots(), 0.85 / len(settings)
    for index, setting in enumerate(settings):
        points = [(titles.index(title), ratio) for title, s, ratio in ratios if s == setting]
        positions = [position + (index + 0.5) * height - 0.425 for position, _ in points]
        bars = axes.barh(positions, [ratio for _, ratio in points], height, label=setting)
        axes.bar_label(bars, fmt="%.1f", fontsize=7, padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(titles)), titles, fontsize=9)
    axes.set(xlabel="speed-up over the fastest baseline", ylim=(len(titles) - 0.5, -0.5))
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    cases = list(map(json.loads, Path(sys.argv[1]).read_text().splitlines()))
    for workload in dict.fromkeys(case["work"] for case in cases):
        print(format_table([case for case in cases if case["work"] == workload]), end="\n\n")
    ratios = list(compute_speedups(cases))
    for title, setting, ratio in [*ratios, *compute_default_step_costs(cases)]:
        print(f"{title}; {setting}: {ratio:.2f}")
    if ratios and len(sys.argv) > 2:
        plot_speedups(ratios, sys.argv[2])
