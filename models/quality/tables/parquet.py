"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from typing import IO

from rewardserve.models.quality.tables.extras import optional
from rewardserve.models.quality.tables.record import DataError, Row

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20


def read_parquet(stream: IO[bytes], source: str) -> Iterator[Row]:
    arrow, parquet = (
        optional(name, "parquet", f"{source} is Parquet") for name in ("pyarrow", "pyarrow.parquet")
    )
    number = 0
    try:
        # With a buffer, pages are read as they are needed, however large the row group is.
        file = parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            for values in batch.to_pylist():
                number += 1
                yield Row(number, values)
    except (arrow.ArrowException, ValueError) as error:
        raise DataError(f"{source} cannot be read as Parquet past row {number}: {error}") from None
