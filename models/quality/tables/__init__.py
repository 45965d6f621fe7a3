"""Files of rows as people save them, read as a stream. Nothing here needs torch."""

from rewardserve.models.quality.tables.cells import as_number
from rewardserve.models.quality.tables.reading import read_records
from rewardserve.models.quality.tables.record import DataError, Record

__all__ = ["DataError", "Record", "as_number", "read_records"]
