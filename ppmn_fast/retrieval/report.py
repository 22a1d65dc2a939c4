"""One HTML page on an evaluation: its figures, its curves, thresholds, and its worst mistakes."""

import base64
import io
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from ppmn_fast.data.dataset import Dataset
from ppmn_fast.files import PathLike, replacing
from ppmn_fast.metrics import MEASURES

RATES = (0.1, 0.01, 0.001, 0.0001)
WORST_QUERIES, SHOWN_MATCHES, PLOTTED_RANKS = 12, 6, 30
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
table { border-collapse: collapse } th, td { padding: .3rem 1rem; border-bottom: 1px solid #ccc; text-align: right }
.curves { max-width: 100% } .query { display: flex; gap: .6rem; margin-bottom: 1rem; overflow-x: auto }
figure { margin: 0; width: 92px; flex: none; font-size: 13px; overflow-wrap: anywhere }
figure img { border: 5px solid #888 } .right img { border-color: #1a7f37 } .wrong img { border-color: #cf222e }
.apart { margin-left: 1.5rem }
"""


def _image(data: bytes, kind: str, attributes: str) -> str:
    return f'<img {attributes} src="data:image/{kind};base64,{base64.b64encode(data).decode()}">'


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["".join(f"<th>{escape(cell)}</th>" for cell in header)]
    lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _curves(cmc: list[float], true_scores: np.ndarray, stranger_scores: np.ndarray) -> str:
    figure = Figure((10, 3.6), layout="constrained")
    ranks, roc = figure.subplots(1, 2)
    ranks.plot(range(1, len(cmc[:PLOTTED_RANKS]) + 1), cmc[:PLOTTED_RANKS], marker=".")
    ranks.set(title="CMC", xlabel="rank", ylabel="queries whose person is found (%)")
    if len(stranger_scores):
        rates = np.geomspace(1 / len(stranger_scores), 1, 60)
        roc.semilogx(rates, [100 * np.mean(true_scores >= x) for x in np.quantile(stranger_scores, 1 - rates)])
    roc.set(title="ROC", xlabel="share of strangers' pairs that pass", ylabel="true pairs that pass (%)")
    for axes in (ranks, roc):
        axes.grid(alpha=0.3)
    figure.savefig(data := io.BytesIO(), format="png", dpi=110)
    return _image(data.getvalue(), "png", 'class="curves" alt="The CMC and ROC curves"')


def _thresholds(true_scores: np.ndarray, stranger_scores: np.ndarray) -> str:
    rates = [rate for rate in RATES if rate * len(stranger_scores) >= 10]
    if not rates:
        return "<p>There are too few pairs of strangers to measure a threshold.</p>"
    levels = np.quantile(stranger_scores, 1 - np.array(rates))
    rows = [
        [f"{100 * rate:g}%", f"{x:+.2f}", f"{100 * np.mean(true_scores >= x):.1f}%"] for rate, x in zip(rates, levels)
    ]
    return _table(["False alarms", "Threshold", "True pairs that pass"], rows)


def _picture(dataset: Dataset, row: int, caption: str, kinds: str) -> str:
    Image.fromarray(dataset.images[np.array([row])][0]).save(data := io.BytesIO(), "JPEG", quality=90)
    name = escape(str(dataset.people[row]))
    picture = _image(data.getvalue(), "jpeg", f'alt="{name}"')
    return f'<figure class="{kinds}">{picture}<figcaption>{caption}<br>{name}</figcaption></figure>'


def _worst_queries(dataset: Dataset, scores: np.ndarray, same: np.ndarray, strangers: np.ndarray) -> str:
    best_true = np.where(same, scores, -np.inf).argmax(1)
    ahead = (strangers & (scores >= np.take_along_axis(scores, best_true[:, None], 1))).sum(1) * same.any(1)
    blocks = []
    for query in np.argsort(-ahead, kind="stable")[: min(WORST_QUERIES, np.count_nonzero(ahead))]:
        order = np.argsort(-scores[query], kind="stable")
        shown = order[(same | strangers)[query][order]][:SHOWN_MATCHES]
        figures = [_picture(dataset, dataset.test.probes[query], "query", "")]
        for column in shown:
            verdict = "right" if same[query, column] else "wrong"
            figures.append(
                _picture(dataset, dataset.test.gallery[column], f"{verdict}, {scores[query, column]:+.1f}", verdict)
            )
        if best_true[query] not in shown:
            missed = dataset.test.gallery[best_true[query]]
            figures.append(_picture(dataset, missed, f"missed, rank {ahead[query] + 1}", "right apart"))
        blocks.append(f'<div class="query">{"".join(figures)}</div>')
    return "".join(blocks) or "<p>Every query's first match is right.</p>"


def write_report(
    folder: PathLike,
    dataset: Dataset,
    scores: Tensor,
    result: dict[str, Any],
    sample: tuple[slice, Tensor],
    scores_are_log_odds: bool,
) -> Path:
    """Writes folder/index.html. It holds its pictures, so it is private to its owner.

    `scores` give the ranking. `sample` is some of the probes, with their true scores against the whole gallery.
    """
    test, values = dataset.test, scores.float().numpy()
    names = np.unique(dataset.people, return_inverse=True)[1]
    strangers = names[test.probes, None] != names[test.gallery]
    same = ~strangers
    if test.camera_filter:
        same &= dataset.cameras[test.probes, None] != dataset.cameras[test.gallery]
    some, true_scores = sample[0], sample[1].float().numpy()
    pairs = true_scores[same[some]], true_scores[strangers[some]]
    figures = [
        [title, f"{result[key]:.1f}", "{:.1f} to {:.1f}".format(*result["intervals"][key])]
        for key, title in MEASURES.items()
    ]
    use = "Pass a threshold to <code>ppmn search --threshold</code>." if scores_are_log_odds else ""
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Evaluation</title><style>{STYLE}</style>
<h1>Evaluation</h1>
<p>{escape(result["protocol"])}. There are {result["queries"]} queries and {result["gallery"]} gallery pictures.</p>
{_table(["Measure", "Percent", "95% interval"], figures)}
<h2>Curves</h2>{_curves(result["cmc"], *pairs)}
<h2>Thresholds</h2>
<p>A false alarm is a query and a stranger's picture that score at least the threshold. {use}</p>{_thresholds(*pairs)}
<h2>The worst queries</h2>
<p>Each query stands beside its best matches, and then the true picture that they hid.</p>
{_worst_queries(dataset, values, same, strangers)}
</html>
"""
    path = Path(folder, "index.html")
    with replacing(path, private=True) as temporary:
        temporary.write_text(page, "utf-8", "replace")
    return path
