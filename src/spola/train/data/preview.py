"""Shows a run's first samples as the model will see them."""

import dataclasses
import itertools
from collections.abc import Iterator

from spola.data.batch import IGNORED
from spola.parallel.mesh import Mesh
from spola.terminal import printable
from spola.train.data.inputs import Inputs, read_inputs
from spola.train.data.stream import Draw, Stream
from spola.train.data.summary import describe_data
from spola.train.model.build import model_config
from spola.train.settings import Settings


def preview(settings: Settings, count: int) -> Iterator[str]:
    """Lines of text. It needs neither ranks nor the model's weights."""
    inputs = read_inputs(settings, model_config(settings.model), with_weights=False)
    yield from describe_data(settings, inputs)
    yield "The loss is taken on the tokens in ⟦ ⟧."
    stream = Stream(inputs.data, dataclasses.replace(settings, global_batch=1), Mesh())
    for draw in itertools.islice((draw for draw in stream.draws(epochs=1) if draw.samples), count):
        yield from _lines(inputs, draw)


def _lines(inputs: Inputs, draw: Draw) -> Iterator[str]:
    batch = draw.batch
    real = batch.positions[0] >= 0
    tokens, labelled = batch.tokens[0, real].tolist(), (batch.labels[0, real] != IGNORED).tolist()
    starts = [*(batch.positions[0] == 0).nonzero().flatten().tolist(), len(tokens)]
    yield f"\nSample {draw.samples[0]}: {len(tokens)} tokens, {sum(labelled)} labelled, {int((~real).sum())} padding"
    for number, (start, end) in enumerate(itertools.pairwise(starts), 1):
        if len(starts) > 2:
            yield f"--- example {number} of {len(starts) - 1}"
        runs = itertools.groupby(range(start, end), labelled.__getitem__)
        texts = [(is_labelled, _decode(inputs, [tokens[at] for at in run])) for is_labelled, run in runs]
        yield printable("".join(f"⟦{text}⟧" if is_labelled else text for is_labelled, text in texts))


def _decode(inputs: Inputs, ids: list[int]) -> str:
    if inputs.tokenizer is None:
        return "".join(f" {token}" for token in ids)
    return str(inputs.tokenizer.decode(ids, clean_up_tokenization_spaces=False))
