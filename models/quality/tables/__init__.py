"""Files of rows as people save them, read as a stream. Nothing here needs torch."""

from rewardserve.models.quality.tables.reading import read_records
from rewardserve.models.quality.tables.record import DataError, Record

__all__ = ["DataError", "Record", "read_records"]
