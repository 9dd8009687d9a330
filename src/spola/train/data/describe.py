"""What a run says about its data before it starts, and its first samples as the model will see them."""

import dataclasses
import itertools
from collections.abc import Iterator

from spola.data import Corpus, Examples
from spola.data.batch import IGNORED
from spola.parallel.mesh import Mesh
from spola.terminal import printable
from spola.train.data.inputs import Inputs, read_inputs
from spola.train.data.stream import Draw, Stream
from spola.train.model.build import model_config
from spola.train.settings import Settings


def describe_data(settings: Settings, inputs: Inputs) -> Iterator[str]:
    """A line for each corpus of examples, of a mixture or of a held-out share, and whatever reading it has noted."""
    sides = [("--data", settings.data, inputs.data)]
    if inputs.held_out and settings.eval_share:
        sides.append(("--eval-share", tuple(f"--eval-share of {name}" for name in settings.data), inputs.held_out))
    elif inputs.held_out:
        sides.append(("--eval-data", settings.eval_data, inputs.held_out))
    for option, names, data in sides:
        for number, corpus in enumerate(data.corpora):
            label = names[number] if settings.weights else option
            if isinstance(corpus, Examples):
                yield from _describe_examples(label, corpus)
            elif settings.weights or settings.eval_share:
                yield f"{label}: {len(corpus):,} samples."
            yield from _notes(label, corpus)


def _describe_examples(label: str, corpus: Examples) -> Iterator[str]:
    line = f"{label}: {corpus.num_examples:,} examples in {len(corpus):,} samples, "
    line += f"{corpus.num_tokens / len(corpus) / corpus.seq_len:.0%} full; "
    line += f"{corpus.truncated:,} truncated at --seq-len {corpus.seq_len}"
    if corpus.left_out:
        line += f", and {corpus.left_out:,} more left out, since no answer begins that early"
    yield f"{line}."
    if corpus.fitting_length:
        yield f"{label}: 99% of the examples fit in --seq-len {corpus.fitting_length}."


def _notes(label: str, corpus: Corpus | Examples) -> Iterator[str]:
    notes = corpus.notes
    yield from notes.warnings
    if notes.bad_records:
        yield f"{label}: {notes.bad_records:,} bad record{'s are' if notes.bad_records > 1 else ' is'} left out:"
        yield from (f"  {line}" for line in notes.first_bad_records)
        if notes.bad_records > len(notes.first_bad_records):
            yield f"  All are listed in {notes.bad_records_file}"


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
