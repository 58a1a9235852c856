"""Opens a task or attack file, and hands its text to the reader of its format."""

import gzip
import io
import itertools
import shlex
import zlib

from etils import epath

from dtjax.base import limits, storage
from dtjax.base.errors import DtjaxError
from dtjax.data.json_rows import read_json_rows
from dtjax.data.records import Columns, Record
from dtjax.data.table_rows import read_table_rows

_READERS = {
    ".json": read_json_rows,
    ".jsonl": read_json_rows,
    ".ndjson": read_json_rows,
    ".csv": read_table_rows,
    ".tsv": read_table_rows,
}

# Neither conversion changes a cell such as 007 or NA, or replaces a file.
_SHEET_TO_CSV = (
    "pandas.read_excel(sys.argv[1], header=None, dtype=str, na_filter=False)"
    '.to_csv(sys.argv[2], header=False, index=False, mode="x")'
)
_PARQUET_TO_JSONL = (
    'pandas.read_parquet(sys.argv[1], dtype_backend="pyarrow")'
    '.to_json(open(sys.argv[2], "x"), orient="records", lines=True, date_format="iso")'
)
# For each ending: what is converted, the package that pandas needs, the code, and the new ending.
_CONVERSIONS = {
    ".xlsx": ("its first sheet", "openpyxl", _SHEET_TO_CSV, ".csv"),
    ".xls": ("its first sheet", "xlrd", _SHEET_TO_CSV, ".csv"),
    ".ods": ("its first sheet", "odfpy", _SHEET_TO_CSV, ".csv"),
    ".parquet": ("it", "pyarrow", _PARQUET_TO_JSONL, ".jsonl"),
}


def read_records(path: str, columns: Columns, byte_limit: int, what: str) -> list[Record]:
    """Returns the rows of a JSON, JSON Lines, CSV or TSV file, without the empty ones.

    Args:
        path: The file. Its ending gives the format, and may be followed by `.gz`.
        columns: What the file should hold.
        byte_limit: The most bytes that it may have, both packed and unpacked.
        what: How an error names it, such as "the task file".
    """
    file = epath.Path(path)
    is_packed = file.suffix.lower() == ".gz"
    ending = (file.with_suffix("") if is_packed else file).suffix.lower()
    if ending in _CONVERSIONS and not is_packed:
        raise _needs_conversion(file, ending)
    if ending not in _READERS:
        raise DtjaxError(
            f"cannot tell the format of {path}; end its name in {', '.join(_READERS)},"
            " followed by .gz if it is packed with gzip"
        )

    content = storage.read_limited(file, byte_limit, what)
    if is_packed:
        content = _unpack(content, byte_limit, f"{what} {path}")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DtjaxError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if not text.strip():
        return []

    rows = _READERS[ending](text, path, columns)
    records = list(itertools.islice(rows, limits.MAX_TASK_ROWS + 1))
    if len(records) > limits.MAX_TASK_ROWS:
        raise DtjaxError(f"{path} has more than {limits.MAX_TASK_ROWS:,} rows; keep fewer")
    return [record for record in records if not record.is_empty]


def _unpack(packed: bytes, byte_limit: int, name: str) -> bytes:
    try:
        with gzip.open(io.BytesIO(packed)) as stream:
            content = stream.read(byte_limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise DtjaxError(f"{name} is not a whole gzip file ({error}); pack it again") from error
    if len(content) > byte_limit:
        raise DtjaxError(f"{name} unpacks to over the limit of {byte_limit >> 20} MiB; shorten it")
    return content


def _needs_conversion(file: epath.Path, ending: str) -> DtjaxError:
    part, package, code, new_ending = _CONVERSIONS[ending]
    converted = file.with_suffix(new_ending)
    command = shlex.join(["python", "-c", f"import sys, pandas; {code}", str(file), str(converted)])
    return DtjaxError(
        f"dtjax does not read {ending} files; convert {part} with:"
        f" pip install pandas {package} && {command}"
    )
