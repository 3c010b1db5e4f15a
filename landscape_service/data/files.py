"""Reads the lines of a text file, and the prompts and answers of a table, as far as needed."""

import codecs
import glob
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from landscape_service.core.errors import JobError, LandscapeError, listed, require_exists

TABLE_ENDINGS = (".csv", ".jsonl")

_ENCODING = "utf-8-sig"  # With or without a BOM.
_LONGEST_BLANK_FILE = 4096
_PROMPT_COLUMNS = ("prompt", "question", "instruction")
_ANSWER_COLUMNS = ("answer", "completion", "response")


class Exchange(NamedTuple):
    prompt: str
    answer: str


def library(name: str) -> ModuleType:
    """Imports one of the libraries of the `data` extra."""
    try:
        return import_module(name)
    except ImportError as error:
        raise JobError(f"This needs {name}: install the `data` extra.") from error


@contextmanager
def _reading(path: Path) -> Iterator[str]:
    """Yields the path as a pattern for `datasets`, and explains a file that cannot be read."""
    require_exists(path)
    is_short = path.stat().st_size < _LONGEST_BLANK_FILE
    if is_short and not path.read_bytes().removeprefix(codecs.BOM_UTF8).strip():
        raise JobError(f"{path} is empty. Give a file with some data.")
    try:
        yield glob.escape(str(path.resolve()))
    except LandscapeError:
        raise
    except UnicodeError as error:
        raise JobError(f"{path} is not text in UTF-8. Save it in that encoding.") from error
    except (OSError, ValueError) as error:
        raise JobError(f"{path} cannot be read: {str(error).strip()}") from error


def read_lines(path: Path) -> Iterator[str]:
    """Yields the lines of a file that are not blank."""
    with _reading(path) as pattern:
        rows = library("datasets").Dataset.from_text(pattern, encoding=_ENCODING, streaming=True)
        yield from (row["text"] for row in rows if row["text"].strip())


def read_exchanges(path: Path) -> Iterator[Exchange]:
    """Yields the prompt and the answer of each row of a CSV or JSONL file."""
    rows = _csv_rows(path) if path.suffix.lower() == ".csv" else _json_rows(path)
    for number, row in enumerate(rows, 1):
        if not any(str(value or "").strip() for value in row.values()):
            continue  # A spreadsheet saves a blank row as commas.
        where = f"Row {number} of {path}"
        yield Exchange(_cell(row, _PROMPT_COLUMNS, where), _cell(row, _ANSWER_COLUMNS, where))


def _csv_rows(path: Path) -> Iterator[Mapping[str, object]]:
    datasets = library("datasets")
    options = {"encoding": _ENCODING, "streaming": True, "na_filter": False, "index_col": False}
    with _reading(path) as pattern:
        columns: Mapping[str, object] = next(
            iter(datasets.Dataset.from_csv(pattern, nrows=1, **options)), {}
        )
        # Every cell is text, or an answer such as 007 would become a number.
        features = datasets.Features(dict.fromkeys(columns, datasets.Value("string")))
        if columns:
            yield from datasets.Dataset.from_csv(pattern, features=features, **options)


def _json_rows(path: Path) -> Iterator[Mapping[str, object]]:
    """Each line is parsed by itself, since Arrow would turn an answer such as a date into one."""
    for number, line in enumerate(read_lines(path), 1):
        try:
            row = json.loads(line, parse_int=str, parse_float=str)
        except ValueError as error:
            raise JobError(f"Row {number} of {path} is not JSON ({error}).") from error
        if not isinstance(row, dict):
            raise JobError(
                f"Row {number} of {path} is no JSON object, with a prompt and an answer."
            )
        yield row


def _cell(row: Mapping[str, object], names: Sequence[str], where: str) -> str:
    """The text in the one column of a row that has any of these names."""
    columns = [column for column in row if column.strip().lower() in names]
    if not columns:
        raise JobError(
            f"{where} has no column '{names[0]}' (or {' or '.join(names[1:])}). "
            f"It has: {listed(row)}."
        )
    if len(columns) > 1:
        raise JobError(f"{where} has both {' and '.join(columns)}. Rename the one not to use.")
    value = row[columns[0]]
    if not (isinstance(value, str) and value.strip()):
        raise JobError(f"{where} has no text under '{columns[0]}'. Fill it in, or remove the row.")
    return value.replace("\r\n", "\n").strip()
