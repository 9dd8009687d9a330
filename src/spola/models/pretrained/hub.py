"""Finds a model's files by its name: a folder, or a Hub id with an optional `@revision`."""

from functools import cache
from pathlib import Path

from transformers.utils.hub import resolve_revision

from spola.compat.transformers_loader import find_model_file, find_weight_files

_resolved = cache(resolve_revision)


def split_revision(name: str) -> tuple[str, str | None]:
    """The folder or repository in a name, and the branch, tag or commit that it asks for. A path may hold an @."""
    repository, at, revision = name.partition("@")
    if not at or Path(name).exists() or name.startswith(("/", ".")):
        return name, None
    if not repository or not revision:
        raise ValueError(f"{name} lacks a name or a revision. Write it as owner/model@BRANCH, @TAG or @COMMIT.")
    if Path(repository).exists():
        raise ValueError(f"{name} asks for a revision, but {repository} is a folder here, which has none.")
    return repository, revision


def resolve(name: str) -> tuple[str, str | None]:
    """The folder or repository, and the `revision` to give to transformers.

    A process asks the Hub once, so that config, tokenizer and weights are of one commit. If the Hub cannot be reached,
    its cache answers.
    """
    repository, revision = split_revision(name)
    return (name, None) if Path(repository).exists() else (repository, _resolved(repository, revision))


def forget_commits() -> None:
    """At a command's start. A notebook's process outlives many, and a branch may move between them."""
    _resolved.cache_clear()


def commit_of(name: str) -> str | None:
    """The commit that this process reads. None for a folder, and for a name that neither Hub nor cache knows."""
    return getattr(resolve(name)[1], "resolved", None)


def pin(repository: str, revision: str | None) -> str:
    """The name that `split_revision` takes apart."""
    return f"{repository}@{revision}" if revision and not Path(repository).exists() else repository


def find_file(name: str, file: str) -> str | None:
    """The local path of one of a model's files, fetched if need be. None if there is no such file."""
    return find_model_file(*resolve(name), file)


def weight_files(name: str) -> list[str]:
    """Local paths of a model's safetensors files, fetched if need be."""
    return find_weight_files(*resolve(name))
