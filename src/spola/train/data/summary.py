"""What a run says about its data before it starts."""

from collections.abc import Iterator

from spola.data import Corpus, Examples
from spola.train.data.inputs import Inputs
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
