"""The manual's table of models, and the refusals that it may show."""

from pathlib import Path

import transformers

from tests.architectures.trials import CELLS

PAGE = Path(__file__).parents[2] / "docs/architectures.md"
PASS = "yes"
_REFUSALS = {  # A word that the page explains, and the error that it stands for. Any other error is a failure.
    "not causal": "a token's logits depend on later tokens or on other samples",
    "no plan": "has no tensor plan",
    "no layers": "need experts in transformers' common convention",
    "no logits": "gives no router logits",
}
_START = "<!-- Written by `make architectures-table`. -->"


def refusal(message):
    return next((word for word, text in _REFUSALS.items() if text in message and "Traceback" not in message), None)


def page_with(results):
    trained = sum(outcomes["Step"] not in _REFUSALS for outcomes in results.values())
    rows = [["Model type", *CELLS], ["---"] * (len(CELLS) + 1)]
    rows += [[f"`{kind}`", *outcomes.values()] for kind, outcomes in results.items()]
    version = transformers.__version__
    summary = f"Of the {len(results)} MoE architectures in transformers {version}, {trained} train and export."
    lines = [_START, summary, "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    return PAGE.read_text().partition(_START)[0] + "\n".join(lines)
