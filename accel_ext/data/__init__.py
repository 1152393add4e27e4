"""From users' files and data sets to batches of one fixed shape.

A `Source` gives documents, an `Encoder` makes them tokens, `Splits` lays those out in rows, and a `Loader` deals
the rows out as batches.
"""

from .batch.loader import Loader, Position, Update
from .batch.splits import Splits
from .chat.stops import stop_tokens
from .errors import DataError
from .records.columns import NAMES as COLUMN_NAMES
from .sources import Files, PythonDocs, Source, open_dataset
from .store.tokenizing import Encoder

__all__ = [
    "COLUMN_NAMES",
    "DataError",
    "Encoder",
    "Files",
    "Loader",
    "Position",
    "PythonDocs",
    "Source",
    "Splits",
    "Update",
    "open_dataset",
    "stop_tokens",
]
