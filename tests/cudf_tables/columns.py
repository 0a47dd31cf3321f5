"""A column of each of cuDF's kinds, in Arrow, whose buffers are laid out as cuDF's."""

import decimal
import itertools

import pyarrow as pa

ROWS = 1100
#: Slices that start within a byte of the mask and at its edges, and an empty one.
CUTS = [0, 3, 64, 64, 581, 1099, ROWS]
PIECES = list(itertools.pairwise(CUTS))


def _text(n):
    return None if n % 13 == 5 else "aé"[n % 2] * (n % 5) + str(n) * (n % 3)


def _record(n):
    return {"n": None if n % 4 == 1 else n, "text": _text(n), "list": [n] * (n % 3)}


def _amount(n):
    return decimal.Decimal(n) / 100


_RECORD = pa.struct(
    {"n": pa.int16(), "text": pa.string(), "list": pa.list_(pa.int64())}
)
#: For each kind, its type and the value of row ``n``.
KINDS = {
    "bool": (pa.bool_(), lambda n: n % 3 == 0),
    "int8": (pa.int8(), lambda n: n % 100),
    "uint64": (pa.uint64(), lambda n: n**5),
    "float32": (pa.float32(), lambda n: n / 4),
    "datetime": (pa.timestamp("ms"), int),
    "zoned": (pa.timestamp("us", "Europe/Paris"), int),
    "timedelta": (pa.duration("s"), int),
    "decimal32": (pa.decimal32(7, 2), _amount),
    "decimal64": (pa.decimal64(12, 2), _amount),
    "decimal128": (pa.decimal128(30, 2), _amount),
    "string": (pa.string(), lambda n: _text(n) or ""),
    "wide string": (pa.large_string(), lambda n: _text(n) or ""),
    "blank string": (pa.string(), lambda n: ""),
    "list": (pa.list_(pa.int32()), lambda n: [n, None, -n][: n % 4]),
    "lists": (pa.list_(pa.list_(pa.string())), lambda n: [[_text(n)], None][: n % 3]),
    "struct": (_RECORD, _record),
    "structs": (pa.list_(_RECORD), lambda n: [_record(n), None][: n % 3]),
    "category": (pa.dictionary(pa.uint8(), pa.string()), lambda n: "xyz"[n % 3]),
}


def column(kind, nulls):
    arrow_type, value = KINDS[kind]
    rows = [None if nulls and n % 7 in (2, 3) else value(n) for n in range(ROWS)]
    return pa.array(rows, arrow_type)
