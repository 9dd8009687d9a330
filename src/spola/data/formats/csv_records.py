"""Reads CSV and TSV."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

from spola.data.formats.lines import is_text, not_text, read_lines
from spola.data.formats.records import RecordError, RecordWarning, choose_columns, columns_to_read, wanted
from spola.data.formats.values import from_json, spells_messages

_EXCEL_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t|]*\s*', re.IGNORECASE)
_LOOK_AHEAD = 100  # The most lines of a header, and the rows that show whether all end in a delimiter.
_QUOTES_ENCLOSE = (
    "the quotes around a field are taken to enclose it, as spreadsheets write them, here and in later rows. If they "
    "are part of the text, enclose the field in quotes and double those inside it."
)


class _Row(NamedTuple):
    number: int
    cells: list[str]
    written: str


def csv_records(stream: IO[bytes], name: str, column: str | None, delimiters: str) -> Iterator[tuple[int, object]]:
    """Each row's line, and its record, error or warning. Bad quoting hides where rows end, and so is fatal."""
    csv.field_size_limit(2**31 - 1)
    lines = _from_content(read_lines(stream, name))
    opening = list(itertools.islice(lines, _LOOK_AHEAD))
    if opening and (stated := _EXCEL_DELIMITER.fullmatch(opening[0][1])):
        delimiters, opening = stated[1], list(_from_content(opening[1:]))
    if not opening:
        return
    key = column and column.casefold()
    dialect = _choose_dialect(opening, name, column, delimiters)
    rows = _rows(itertools.chain(opening, lines), name, dialect)
    header = next(rows)
    names = _names(header.cells)
    places = {}
    for chosen in columns_to_read(names, key):
        if names.count(chosen) > 1:
            raise ValueError(f"{name}, line {header.number}: several columns are named {chosen!r}. Rename all but one.")
        places[column if column and chosen == key else chosen] = names.index(chosen)
    first = list(itertools.islice(rows, _LOOK_AHEAD))
    width = _width(first, len(names))
    lists = _list_columns(first, places, column)
    needed = max((names.index(name) for name in choose_columns(names, key)), default=0)
    is_doubtful = False
    for row in itertools.chain(first, rows):
        where = f"{name}, line {row.number}"
        if delimiters == "\t" and '"' in row.written and '"' not in header.written:
            _refuse_stray_quotes(row, where, places.values(), len(names))
            if not is_doubtful and (is_doubtful := _has_plain_quoted_field(row, len(names))):
                yield row.number, RecordWarning(f"{where}: {_QUOTES_ENCLOSE}")
        if not is_text(row.written):
            yield row.number, RecordError(not_text(name, row.number))
        elif not needed < len(row.cells) <= width or any(map(str.strip, row.cells[len(names) :])):
            problem = f"the row has {len(row.cells)} fields, but the header has {len(names)}"
            yield row.number, RecordError(f"{where}: {problem}. {_how_to_quote(dialect)}")
        else:
            record = {chosen: row.cells[place] for chosen, place in places.items() if place < len(row.cells)}
            yield row.number, _decoded(record, lists, where)


def _from_content(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    return itertools.dropwhile(lambda line: not line[1].strip(' \n",;\t'), lines)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"').casefold() for cell in cells]


def _how_to_quote(dialect: Mapping[str, Any]) -> str:
    return (
        f"Put a text that holds {dialect['delimiter']!r}, a quote or a line break in quotes, and double the quotes "
        "inside it."
    )


def _choose_dialect(opening: list[tuple[int, str]], name: str, column: str | None, delimiters: str) -> dict[str, Any]:
    """The delimiter is the one under which the header names the column."""
    (number, first), lines = opening[0], [line for _, line in opening]
    fitting: dict[tuple[str, ...], dict[str, Any]] = {}
    for delimiter in delimiters:
        # In a header such as `id, text`, the space belongs to the delimiter.
        spaced = any(cell.startswith(" ") for cell in next(csv.reader(lines, delimiter=delimiter))[1:])
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
        try:
            names = _names(next(csv.reader(lines, strict=True, **dialect)))
        except csv.Error:
            continue
        if columns_to_read(names, column and column.casefold()):
            fitting.setdefault(tuple(names), dialect)
    header = f"{name}, line {number}: the header {first.strip()[:200]!r}"
    if not fitting:
        raise ValueError(
            f"{header} has no {wanted(column)}. The first line must name the columns; choose the one that holds the "
            "text."
        )
    if len(fitting) > 1:
        found = [dialect["delimiter"] for dialect in fitting.values()]
        raise ValueError(
            f"{header} can be split at {found[0]!r} or at {found[1]!r}. Put the name that holds one of them in quotes, "
            f"or a line such as sep={found[1]} above it."
        )
    return next(iter(fitting.values()))


def _rows(lines: Iterable[tuple[int, str]], name: str, dialect: Mapping[str, Any]) -> Iterator[_Row]:
    """The rows that are not blank."""
    taken: list[tuple[int, str]] = []

    def take() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line[1]

    try:
        for cells in csv.reader(take(), strict=True, **dialect):
            if any(map(str.strip, cells)):
                yield _Row(taken[0][0], cells, "".join(line for _, line in taken))
            taken.clear()
    except csv.Error as error:
        raise ValueError(f"{name}, line {taken[0][0]}: {error}. {_how_to_quote(dialect)}") from None


def _width(rows: list[_Row], columns: int) -> int:
    """The most fields of a row. Some programs end every row with a delimiter; in one row alone, it is a text's."""
    return max(columns, min(len(row.cells) for row in rows)) if len(rows) > 1 else columns


def _refuse_stray_quotes(row: _Row, where: str, places: Iterable[int], columns: int) -> None:
    """Some programs quote a TSV's cells as in CSV, and others write quotes as they are. This row could be either."""
    lines = [line.split("\t") for line in row.written.split("\n") if line.strip()]
    joins_rows = len(lines) > 1 and columns > 1 and all(len(fields) == columns for fields in lines)
    plain = [row.cells[place] for place in places if place < len(row.cells)]
    needless = any(f'"{cell}"' in lines[0] for cell in plain if cell and not re.search('[",;]', cell))
    if joins_rows or needless:
        raise ValueError(
            f"{where}: a field starts with a quote, which may be part of the text or may only enclose it. If it is "
            "text, enclose the field in quotes and double those inside it. If not, quote the header's names too."
        )


def _has_plain_quoted_field(row: _Row, columns: int) -> bool:
    """Whether a field is in quotes with nothing inside, such as a doubled quote, to show that they only enclose it."""
    cells = (cell for cell in row.cells if not re.search('["\t]', cell) and (columns == 1 or "\n" not in cell))
    return any(f'"{cell}"' in row.written for cell in cells if cell)


def _list_columns(rows: list[_Row], places: Mapping[str, int], column: str | None) -> tuple[str, ...]:
    """The columns that may hold text, but in the first rows hold lists of messages or, if chosen by name, any lists."""
    found = []
    for name in places.keys() & (() if column == "text" else (column,) if column else ("prompt", "completion")):
        cells = [cell for row in rows for cell in row.cells[places[name] :][:1] if cell.strip()]
        if cells and all(spells_messages(cell) or (column and isinstance(from_json(cell), list)) for cell in cells):
            found.append(name)
    return tuple(sorted(found))


def _decoded(record: dict[str, Any], lists: Iterable[str], where: str) -> object:
    for name in (name for name in lists if record[name].strip()):
        if not isinstance(value := from_json(record[name]), list):
            return RecordError(
                f"{where}: {name!r} holds {record[name][:40]!r}, but the column holds lists, as its first rows show. "
                "Write each as JSON, with double quotes."
            )
        record[name] = value
    return record
