"""A run as one HTML page that needs no network: curves, the experts' load, and who waited for whom."""

from collections.abc import Iterator
from datetime import timedelta
from html import escape
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from spola.train.report.history import Curve, ExpertLoad, History, Waits

_POINTS = 2000  # Of a curve. Beyond it, neighbouring steps share a point.
_LABELLED_RESUMES = 8
_LAYOUTS = 4  # Tables of waits, one for each number of ranks.
_BLUE, _BAND, _ORANGE, _GREY = "#2563eb", "rgba(37, 99, 235, 0.15)", "#ea580c", "#6b7280"

_CURVES = {
    "loss": ("Loss", "loss"),
    "tokens_per_s": ("Throughput", "tokens a second"),
    "grad_norm": ("Gradient norm", "before clipping"),
    "imbalance": ("Imbalance", "busiest expert / mean, worst layer"),
}

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<title>{name}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #111827; max-width: 1200px; margin: 2rem auto; padding: 0 1rem }}
h1 {{ overflow-wrap: anywhere }}
h2 {{ font-size: 1.1rem; margin: 0 }}
p, dt {{ color: #4b5563; margin: 0 }}
dl {{ display: flex; flex-wrap: wrap; gap: 0.5rem 3rem; margin-bottom: 2rem }}
dd {{ font-size: 1.4rem; margin: 0 }}
main {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(min(480px, 100%), 1fr)); gap: 2rem }}
section {{ min-width: 0 }}
.wide {{ grid-column: 1 / -1 }}
</style>
<script>{plotly}</script>
</head>
<body>
<h1>{name}</h1>
<dl>{figures}</dl>
<main>{sections}</main>
</body>
</html>
"""


def render(name: str, history: History) -> str:
    sections = [
        _section(title, figure=_draw_curve(history, key, unit))
        for key, (title, unit) in _CURVES.items()
        if key in history.curves
    ]
    sections += [_load_section(history), *_wait_sections(history)]
    figures = "".join(f"<div><dt>{label}</dt><dd>{value}</dd></div>" for label, value in _headline(history))
    return _PAGE.format(name=escape(name), plotly=get_plotlyjs(), figures=figures, sections="".join(sections))


def _headline(history: History) -> Iterator[tuple[str, str]]:
    curves = history.curves
    yield "Step", f"{curves['loss'].steps[-1]:,}"
    yield "Loss", f"{curves['loss'].values[-1]:.4g}"
    if "eval_loss" in curves:
        yield "Held-out loss", f"{curves['eval_loss'].values[-1]:.4g}"
    if "tokens_per_s" in curves:
        yield "Tokens a second, median", f"{np.median(curves['tokens_per_s'].values):,.0f}"
    if "seconds" in curves:
        yield "Time in steps", str(timedelta(seconds=round(sum(curves["seconds"].values))))
    if history.ranks is not None:
        yield "Ranks", f"{history.ranks:,}"
    yield "Resumes", f"{len(history.resumes):,}"


def _section(title: str, note: str = "", figure: go.Figure | None = None, *, wide: bool = False) -> str:
    chart = ""
    if figure is not None:
        figure.update_layout(template="plotly_white", margin={"l": 10, "r": 10, "t": 30, "b": 10})
        figure.update_yaxes(ticklabelstandoff=4)
        config = {"displaylogo": False, "showSendToCloud": False}
        chart = figure.to_html(config, include_plotlyjs=False, full_html=False, default_height=figure.layout.height)
    return f'<section class="{"wide" * wide}"><h2>{title}</h2><p>{note}</p>{chart}</section>'


def _draw_curve(history: History, key: str, unit: str) -> go.Figure:
    traces = list(_thinned(history.curves[key]))
    if has_held_out := key == "loss" and "eval_loss" in history.curves:
        *_, held_out = _thinned(history.curves["eval_loss"])
        traces.append(held_out.update(name="held out", mode="lines+markers", line_color=_ORANGE))
    line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": _GREY, "dash": "dot", "width": 1}}
    marks: list[dict[str, Any]] = []
    for after, ranks in history.resumes:
        marks.append(line | {"x0": after + 0.5, "x1": after + 0.5})
        if len(history.resumes) <= _LABELLED_RESUMES:
            text = "resumed" if ranks is None else f"resumed on {_count(ranks, 'rank')}"
            place = {"textposition": "end", "yanchor": "top", "xanchor": "right"}
            marks[-1]["label"] = {"text": text, **place, "font": {"size": 11, "color": _GREY}}
    figure = go.Figure(traces, {"shapes": marks, "height": 320, "hovermode": "x unified", "showlegend": has_held_out})
    figure.update_layout(xaxis_title="step", yaxis_title=unit, legend={"orientation": "h", "y": 1.12})
    return figure.update_yaxes(rangemode="normal" if key == "loss" else "tozero")


def _thinned(curve: Curve) -> Iterator[go.Scatter]:
    """The curve; or, if it is long, a band that keeps every spike, and the mean inside it."""
    steps, values = np.asarray(curve.steps), np.asarray(curve.values)
    starts = np.arange(0, len(values), -(-len(values) // _POINTS))
    sizes = np.diff(starts, append=len(values))
    x = steps[starts + sizes - 1]
    if len(starts) < len(values):
        for name, extreme, fill in (("lowest", np.fmin, None), ("highest", np.fmax, "tonexty")):
            y = extreme.reduceat(values, starts)
            yield go.Scatter(x=x, y=y, name=name, line_width=0, fill=fill, fillcolor=_BAND, showlegend=False)
    means = np.add.reduceat(values, starts) / sizes
    yield go.Scatter(x=x, y=means, name="training", line={"color": _BLUE, "width": 1.5})


def _load_section(history: History) -> str:
    if history.whole_load is None or history.last_load is None:
        note = "Nothing is logged: the model has no experts, or --stats-every is 0 or has not come round yet."
        return _section("Expert load", note, wide=True)
    loads = [history.whole_load] + [history.last_load] * (history.last_load is not history.whole_load)
    labels = [escape(name, quote=False) for name in history.layers]  # Plotly reads some tags in its labels.
    figure = go.Figure([_draw_load(load).update(visible=load is loads[0]) for load in loads])
    buttons = [
        {"label": f"steps {load.first:,} to {load.last:,}", "args": [{"visible": [load is each for each in loads]}]}
        for load in loads
    ]
    menu = {"type": "buttons", "direction": "right", "x": 0, "xanchor": "left", "y": 1, "yanchor": "bottom"}
    figure.update_layout(updatemenus=[menu | {"buttons": buttons}], height=max(260, 120 + 16 * len(labels)))
    tick = 1 if history.whole_load.rows.shape[1] <= 32 else None  # Plotly would put ticks between so few experts.
    figure.update_xaxes(title="expert", showgrid=False, zeroline=False, dtick=tick, tickformat=",d")
    figure.update_yaxes(autorange="reversed", showgrid=False, zeroline=False)
    figure.update_yaxes(tickvals=list(range(len(labels))), ticktext=labels)
    idle = int((history.last_load.rows == 0).sum())
    note = (
        "Each expert's rows, as a multiple of an even share of its layer's. "
        f"In the last {_count(history.last_load.last - history.last_load.first + 1, 'step')}, "
        f"{_count(idle, 'expert')} got none."
    )
    return _section("Expert load", note, figure, wide=True)


def _draw_load(load: ExpertLoad) -> go.Heatmap:
    shares = load.rows / np.maximum(np.nanmean(load.rows, axis=1, keepdims=True), 1e-9)
    return go.Heatmap(
        z=np.log2(np.clip(shares, 1 / 4, 4)),
        zmin=-2,
        zmax=2,
        customdata=np.stack([shares, load.rows], axis=-1),
        colorscale="RdBu_r",
        colorbar={"tickvals": [-2, -1, 0, 1, 2], "ticktext": ["≤ 1/4", "1/2", "even", "2", "≥ 4"]},
        hovertemplate="%{y}, expert %{x}<br>%{customdata[1]:,} rows, %{customdata[0]:.2f} of even<extra></extra>",
        hoverongaps=False,
        ygap=1,
    )


def _wait_sections(history: History) -> Iterator[str]:
    title = "Who waited for whom"
    measured = [(ranks, waits) for ranks, waits in history.waits.items() if waits.seconds.any()]
    if not measured:
        yield _section(title, "Nothing is logged: no rank was seen to wait for another in an exchange.", wide=True)
    for ranks, waits in sorted(measured, key=lambda pair: -pair[1].steps)[:_LAYOUTS]:
        note = f"Milliseconds a step in the token exchange, over {_count(waits.steps, 'step')}."
        for rank, seconds in waits.caused.most_common(1):
            note += f" The longest waits were for rank {rank}: {1e3 * seconds / waits.steps:.3g} ms a step."
        yield _section(f"{title}, on {_count(ranks, 'rank')}", note, _draw_waits(ranks, waits))


def _draw_waits(ranks: int, waits: Waits) -> go.Figure:
    runs = [(first, min(ranks, first + waits.together) - 1) for first in range(0, ranks, waits.together)]
    labels = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    milliseconds = 1e3 * waits.seconds / waits.steps
    if waits.together == 1:
        np.fill_diagonal(milliseconds, np.nan)
    heat = go.Heatmap(x=labels, y=labels, z=milliseconds, zmin=0, zmax=np.nanmax(milliseconds), colorscale="Oranges")
    heat.update(hovertemplate="%{y} waited for %{x}: %{z:.3g} ms a step<extra></extra>", hoverongaps=False)
    heat.update(texttemplate="%{z:.3g}" if len(labels) <= 8 else None, colorbar_title="ms", xgap=1, ygap=1)
    figure = go.Figure(heat, {"height": 400}).update_xaxes(title="for rank", type="category", showgrid=False)
    return figure.update_yaxes(title="rank that waited", type="category", autorange="reversed", showgrid=False)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
