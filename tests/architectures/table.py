"""The manual's table of models, and the refusals that it may show."""

from pathlib import Path

import transformers

from tests.architectures.trials import CELLS

PAGE = Path(__file__).parents[2] / "docs/architectures.md"
PASS = "yes"
_REFUSALS = {  # An error, and the word for it that the page explains. Any other error is a failure.
    "a token's logits depend on later tokens or on other samples": "not causal",
    "Spola needs a causal language model": "not causal",
    "has no tensor plan": "no plan",
    "does not run when it is split by its own tensor plan": "bad plan",
    "cannot be cut into stages": "no cut",
    "need experts in transformers' common convention": "no layers",
    "gives no router logits": "no logits",
}
_START = "<!-- Written by `make architectures-table`. -->"


def refusal(message):
    return next((word for text, word in _REFUSALS.items() if text in message and "Traceback" not in message), None)


def page_with(results):
    trained = sum(outcomes["Step"] not in _REFUSALS.values() for outcomes in results.values())
    rows = [["Model type", *CELLS], ["---"] * (len(CELLS) + 1)]
    rows += [[f"`{kind}`", *outcomes.values()] for kind, outcomes in results.items()]
    version = transformers.__version__
    summary = f"Of the {len(results)} MoE architectures in transformers {version}, {trained} train and export."
    lines = [_START, summary, "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    return PAGE.read_text().partition(_START)[0] + "\n".join(lines)
