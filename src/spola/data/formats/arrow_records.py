"""Turns the rows of Parquet files and Hub data sets back into the JSON that they were made from.

Arrow gives all objects at one place in the rows the same type. So each gets the keys of all the others, filled with
nulls; whole numbers become floats if one number there has a fraction; and its JSON reader takes dates for time stamps.
"""

import datetime
import json
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import IO, Any

import pyarrow as pa

from spola.data.formats.records import Found, RecordWarning, choose_columns, columns_to_read, no_column, read_records

ROWS_AT_ONCE = 256

Batches = Callable[[], Iterable[Any]]
"""Gives Arrow tables or record batches, from the first row each time that it is called."""

_Place = tuple[str, ...]  # The keys that lead from a row to a value.
_PRINTED_AS_JSON = {"arguments", "tools", "functions", "documents"}


def read_parquet(stream: IO[bytes], name: str, column: str | None) -> Iterator[Found]:
    from pyarrow.parquet import ParquetFile

    try:
        file = ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        columns = _columns(file.schema_arrow.names, name, column)
        yield from read_arrow(lambda: file.iter_batches(ROWS_AT_ONCE, columns=columns, use_threads=False), name, column)
    except pa.ArrowException as error:
        raise ValueError(f"{name} cannot be read as Parquet: {error}") from error


def read_arrow(batches: Batches, name: str, column: str | None) -> Iterator[Found]:
    rows = _Rows(batches, name, column)
    yield from read_records(enumerate(rows, 1), f"{name}, row", column)
    if rows.uncertain:
        yield RecordWarning(
            f"{name}: the objects in {'.'.join(rows.uncertain)!r} differ from row to row, and Arrow stores them as one "
            "type. That loses each one's own order of keys, its own nulls, and the difference between 1 and 1.0. "
            "To learn those as they were written, store tools and arguments as JSON text, or use JSON Lines."
        )


def _columns(names: list[str], name: str, column: str | None) -> list[str]:
    if not (columns := columns_to_read(names, column)):
        raise ValueError(str(no_column(name, column, names)))
    return list(columns)


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind)


def _is_plain(kind: Any) -> bool:
    """Whether Python gets such values as JSON would give them."""
    if _is_list(kind):
        return _is_plain(kind.value_type)
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_integer(kind))


def _places_of_fractions(values: Any, place: _Place) -> Iterator[_Place]:
    if pa.types.is_struct(values.type):
        for field, inner in zip(values.type, values.flatten(), strict=True):
            yield from _places_of_fractions(inner, (*place, field.name))
    elif _is_list(values.type):
        yield from _places_of_fractions(values.flatten(), place)
    elif pa.types.is_floating(values.type) and not all(n.is_integer() for n in values.drop_null().to_pylist()):
        yield place


class _Rows:
    """The records. `uncertain` is the first place, if any, where a template may print one otherwise than its source."""

    def __init__(self, batches: Batches, name: str, column: str | None) -> None:
        self._batches, self._name, self._column = batches, name, column
        self.uncertain: _Place = ()

    def __iter__(self) -> Iterator[object]:
        for batch in self._chosen():
            required = choose_columns(batch.schema.names, self._column)
            restorers = {field.name: self._restorer(field.type, (field.name,)) for field in batch.schema}
            for row in batch.to_pylist():
                yield {key: restorers[key](value) for key, value in row.items() if value is not None or key in required}

    def _chosen(self) -> Iterator[Any]:
        for batch in self._batches():
            yield batch.select(_columns(batch.schema.names, self._name, self._column))

    @cached_property
    def _widened(self) -> set[_Place]:
        """The places with a fraction in some row. That takes a pass of its own, which few data sets need."""
        return {
            place
            for batch in self._chosen()
            for name, values in zip(batch.schema.names, batch.columns, strict=True)
            for chunk in getattr(values, "chunks", [values])
            for place in _places_of_fractions(chunk, (name,))
        }

    def _doubt(self, place: _Place) -> None:
        if not self.uncertain and not _PRINTED_AS_JSON.isdisjoint(place):
            self.uncertain = place

    def _restorer(self, kind: Any, place: _Place) -> Callable[[Any], Any]:
        """The function for values of one type. It is made once, so that no row pays for looking at types."""
        restore: Callable[[Any], Any]
        if _is_plain(kind):
            return lambda value: value
        if pa.types.is_struct(kind):
            fields = {field.name: self._restorer(field.type, (*place, field.name)) for field in kind}

            def restore(value: dict[str, Any]) -> Any:
                kept = {key: fields[key](inner) for key, inner in value.items() if inner is not None}
                if 1 < len(kept) < len(value):
                    self._doubt(place)
                return kept

        elif pa.types.is_map(kind):
            entry = self._restorer(kind.item_type, place)

            def restore(value: list[tuple[Any, Any]]) -> Any:
                return {key: entry(inner) for key, inner in value}

        elif _is_list(kind):
            entry = self._restorer(kind.value_type, place)

            def restore(value: list[Any]) -> Any:
                return [entry(inner) for inner in value]

        elif getattr(kind, "extension_name", None) == "arrow.json":
            restore = json.loads  # Its nulls are the data's own.
        else:

            def restore(value: Any) -> Any:
                return self._scalar(value, place)

        return lambda value: None if value is None else restore(value)

    def _scalar(self, value: Any, place: _Place) -> Any:
        if isinstance(value, float) and value.is_integer() and place in self._widened:
            self._doubt(place)
            return int(value)
        if isinstance(value, datetime.datetime) and value.time() == datetime.time():
            value = value.date()
        if isinstance(value, datetime.date):
            self._doubt(place)
            return value.isoformat()
        return value
