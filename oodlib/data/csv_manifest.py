"""CSV manifests of images, and escaping of CSV cells against formula injection."""

import codecs
import csv
import io
import os
import unicodedata
from pathlib import Path

from oodlib._core.storage import StrPath
from oodlib.data.images import Images, infer_bit_depth, read_files, scan_directory
from oodlib.data.pixels import Decoding

_SEPARATORS = ",;\t|"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n", " ")


def read_images(source: StrPath, labelled: bool = True, bit_depth: int | None = None) -> Images:
    """Return the images in a directory or listed in a CSV manifest."""
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"source must be a directory or a CSV file, got {str(path)!r}")
    return (scan_directory if path.is_dir() else from_csv)(path, labelled, bit_depth)


def from_csv(file: StrPath, labelled: bool = True, bit_depth: int | None = None) -> Images:
    """Load the images that a CSV manifest lists.

    The header may be in any letter case, below a title, and separated by commas, semicolons, tabs
    or pipes. Empty rows are skipped.

    Args:
        file: UTF-8, or UTF-16 with a byte-order mark. Its column ``path`` is relative to the
            file's directory. ``label`` (the class) and ``group`` (such as a patient) are optional.
        labelled: If False, the column ``label`` is not read.
        bit_depth: As in :func:`from_folder`.

    Returns:
        The images in row order, one for each page of a multi-page file.

    Raises:
        FileNotFoundError: A listed image does not exist.
        ValueError: The encoding, the header or a row is invalid.
    """
    file = Path(file).expanduser()
    rows = _read_rows(file)
    if not rows:
        raise ValueError(f"{file} lists no images")
    names = []
    for line, row in rows.items():
        path = row["path"]
        # Windows writes backslashes, and macOS writes decomposed (NFD) Unicode.
        variants = (unicodedata.normalize(f, path.replace("\\", "/")) for f in ("NFC", "NFD"))
        name = next((n for n in (path, *variants) if (file.parent / n).is_file()), None)
        if name is None:
            raise FileNotFoundError(f"{file}, line {line}: there is no image at {path!r}")
        if labelled and row.get("label") == "":
            raise ValueError(f"{file}, line {line}: {path!r} has no label")
        names.append(name)
    root = file.parent
    if any(map(os.path.isabs, names)):
        paths = [(root / name).absolute() for name in names]
        root = Path(os.path.commonpath([path.parent for path in paths]))
        names = [path.relative_to(root).as_posix() for path in paths]
    class_names = [row["label"] for row in rows.values() if labelled and "label" in row]
    groups = [row.get("group", "") for row in rows.values()]
    decoding = Decoding(bit_depth=bit_depth)
    return infer_bit_depth(read_files(root, names, class_names, groups, decoding))


def escape_file_name(name: str) -> str:
    """Return ``name`` with the bytes that are not valid UTF-8 backslash-escaped."""
    return os.fsencode(name).decode(errors="backslashreplace")


def escape_formula(cell: str, is_path: bool = False) -> str:
    """Prefix a cell that a spreadsheet would evaluate: with ``./`` if ``is_path``, else ``'``."""
    return ("./" if is_path else "'") + cell if cell.startswith(_FORMULA_PREFIXES) else cell


def _read_rows(file: Path) -> dict[int, dict[str, str]]:
    """Return each row's cells by column name, keyed by line number."""
    content = file.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(
            f"{file} is not in UTF-8 or UTF-16; Excel's plain CSV is in an encoding such as "
            "Windows-1252, so save it as CSV UTF-8"
        ) from None
    lines = io.StringIO(text, newline=None).readlines()
    try:
        start, separator, header = _find_header(lines)
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
        rows = [(start + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except (csv.Error, LookupError) as error:
        raise ValueError(f"{file} cannot be read: {error}") from None
    rows = [(line, cells) for line, cells in rows if any(cells)]
    records, first_cells = {}, {cells[0] for _, cells in rows}
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise ValueError(f"{file}, line {line}: more cells than header columns; quote the path")
        row = dict(zip(header, cells + [""] * len(header), strict=False))
        unnamed = [cell for name, cell in zip(header, cells, strict=False) if not name]
        # pandas writes its index under an empty header, before the columns.
        has_index = header[0] == "" and cells[0].isdigit() and len(rows) == len(first_cells)
        if "label" not in header and any(unnamed[has_index:]):
            raise ValueError(
                f"{file}, line {line}: a column has no header; name the class column 'label'"
            )
        records[line] = row
    return records


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the line number, separator and columns of the first line with a ``path`` cell."""
    for number, line in enumerate(lines[:20], start=1):
        separator = max(_SEPARATORS, key=line.count)
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        header = [cell.strip().lower() for cell in cells]
        if "path" in header:
            columns = [name for name in header if name]
            if any(columns.count(name) > 1 for name in ("path", "label", "group")):
                raise LookupError(f"the header {columns} repeats path, label or group")
            if "label" not in columns and set(columns) - {"path", "group"}:
                raise LookupError(f"the header is {columns}; name the class column 'label'")
            return number, separator, header
    raise LookupError("it needs a header with the column 'path' and, optionally, 'label'")
