"""Writes docs/speed.md and its plot from docs/speed.json.

usage: python -m benchmarks.report
"""

import json
import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- written by benchmarks/report.py -->\n"
PEERS = {
    "tuned": "Tuned PyTorch",
    "bincount": "Eager `bincount`",
    "our_algorithm": "Our algorithm in PyTorch",
    "as_written": "As written",
    "reference": '`backend="reference"`',
    "scikit_image": "scikit-image",
    "copy": "A copy of the same bytes",
    "encoding": "Encoding alone",
    "frozen": "`freeze()`, made beforehand",
}


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def markdown(cases):
    """A table of our time, and of each peer's as a multiple of it."""
    if all(isinstance(result, str) for result in cases.values()):
        rows = [["Case", "Result"], *map(list, cases.items())]
    else:
        peers = sorted({peer for result in cases.values() for peer in result} - {"ours"}, key=list(PEERS).index)
        rows = [["Case", "Ours", *map(PEERS.get, peers)]]
        for case, seconds in cases.items():
            ratios = (f"{seconds[peer] / seconds['ours']:.2f}x" if peer in seconds else "" for peer in peers)
            rows.append([case, duration(seconds["ours"]), *ratios])
    rows.insert(1, ["---"] * len(rows[0]))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def plot(results):
    curves = {
        machine: tables[name] for machine, tables in results.items() for name in tables if name.startswith("One probe")
    }
    figure = Figure((9, 3.4 * len(curves)), layout="constrained")
    for part, (machine, cases) in zip(figure.subfigures(len(curves), squeeze=False).flat, curves.items()):
        dtype = next(iter(cases)).rpartition(" ")[2]
        part.suptitle(f"One probe against an encoded gallery, {dtype}: {machine}", size=10)
        for axes, head in zip(part.subplots(1, 2), ("paper", "light")):
            sizes = {
                int(m[1]): x
                for case, x in cases.items()
                if (m := re.fullmatch(rf"{head} head, 1 x (\d+), {dtype}", case))
            }
            for side, label in {"ours": "Ours", **PEERS}.items():
                if points := sorted((size, size / x[side]) for size, x in sizes.items() if side in x):
                    axes.semilogx(*zip(*points), marker="o", label=label)
            axes.set(title=f"{head} head", xlabel="gallery size", ylabel="pairs a second", ylim=0)
            axes.legend()
    figure.savefig(DOCS / "pairs_per_second.svg", metadata={"Date": None})


def main():
    results, page = json.loads((DOCS / "speed.json").read_text()), DOCS / "speed.md"
    text = page.read_text().partition(MARK)[0] + MARK
    for machine, tables in results.items():
        text += f"\n## {machine}\n"
        text += "".join(f"\n### {table[0].upper()}{table[1:]}\n\n{markdown(cases)}" for table, cases in tables.items())
    page.write_text(text)
    plot(results)


if __name__ == "__main__":
    main()
