"""Corpora, examples and the sample stream."""

import inspect

from spola.data.batch import Batch as Batch
from spola.data.corpus.documents import Corpus as Corpus
from spola.data.corpus.examples import Examples as Examples
from spola.data.corpus.loading import load_corpus as load_corpus, load_samples as load_samples
from spola.data.sampler.batches import DistributedBatchSampler as DistributedBatchSampler
from spola.data.sampler.mixture import Mixture as Mixture, MixtureSampler as MixtureSampler
from spola.data.sources.files import standard_library as standard_library
from spola.data.text.tokenizer import byte_tokenizer as byte_tokenizer

__all__ = [name for name, value in globals().items() if not (name.startswith("_") or inspect.ismodule(value))]
