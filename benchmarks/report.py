"""Writes docs/speed.md from docs/speed.json.

usage: python -m benchmarks.report
"""

import json
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- written by benchmarks/report.py -->\n"
PEERS = {
    "tuned": "Tuned PyTorch",
    "openvino": "OpenVINO",
    "onnx_runtime": "ONNX Runtime",
    "float_runtime": "The faster runtime in float",
    "bincount": "Eager `bincount`",
    "our_algorithm": "Our algorithm in PyTorch",
    "as_written": "As written",
    "reference": '`backend="reference"`',
    "scikit_image": "scikit-image (16 times the windows)",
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


def main():
    results, page = json.loads((DOCS / "speed.json").read_text()), DOCS / "speed.md"
    text = page.read_text().partition(MARK)[0] + MARK
    for machine, tables in results.items():
        text += f"\n## {machine}\n"
        text += "".join(f"\n### {table[0].upper()}{table[1:]}\n\n{markdown(cases)}" for table, cases in tables.items())
    page.write_text(text)


if __name__ == "__main__":
    main()
