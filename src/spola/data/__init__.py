"""Corpora, examples and the sample stream."""

from spola.data.batch import Batch
from spola.data.corpus.documents import Corpus
from spola.data.corpus.examples import Examples
from spola.data.corpus.loading import load_corpus, load_samples
from spola.data.sampler.batches import DistributedBatchSampler
from spola.data.sampler.mixture import Mixture, MixtureSampler
from spola.data.sources.files import standard_library
from spola.data.text.tokenizer import byte_tokenizer

__all__ = [
    "Batch",
    "Corpus",
    "DistributedBatchSampler",
    "Examples",
    "Mixture",
    "MixtureSampler",
    "byte_tokenizer",
    "load_corpus",
    "load_samples",
    "standard_library",
]
