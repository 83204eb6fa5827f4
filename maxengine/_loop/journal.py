"""A run's record on disk: one file for the rows and events between each save and the next."""

import array
import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from maxengine._checkpoint.store import Store
from maxengine._loop.encoding import decode, encode
from maxengine._loop.record import Event, Record, Row
from maxengine._runtime.log import warn


def file_name(number: int) -> str:
    return f"record/{number}.npz"


class Journal:
    """What has happened since the last save. Of arrays, it keeps those of evaluations."""

    def __init__(self) -> None:
        self.record = Record()
        self._amendment: Row = {}  # To the last row of the files so far.

    def append(self, row: Row) -> None:
        self.record.append({key: x for key, x in row.items() if not isinstance(x, np.ndarray)})

    def amend(self, row: Row) -> None:
        if self.record.length:
            self.record.amend(row)
        else:
            self._amendment |= row

    def take(self) -> bytes | None:
        """Returns the next file, if anything has happened, and starts afresh."""
        record = self.record
        if not (record.length or record.events or self._amendment):
            return None
        header = {
            "names": list(record.scalars),
            "events": record.events,
            "arrays": encode(record.arrays),
            "amendment": encode(self._amendment),
        }
        columns = np.reshape(
            [record.column(name) for name in record.scalars], (-1, record.length or 1)
        )
        file = io.BytesIO()
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), columns=columns)
        self.record, self._amendment = Record(), {}
        return file.getvalue()


def read_record(store: Store, files: int) -> Record:
    """Joins a run's first `files` files. Any later ones are from saves that were never finished."""

    def read(number: int) -> tuple[Row, Record]:
        path = store.root / file_name(number)
        try:
            return _parse(path.read_bytes())
        except (FileNotFoundError, zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            warn(f"{path} is damaged ({type(error).__name__}), so the history lacks its steps.")
            return {}, Record()

    whole = Record()
    with ThreadPoolExecutor(16) as pool:  # On a bucket, each read mostly waits.
        for amendment, part in pool.map(read, range(files)):
            whole.amend(amendment)
            whole.extend(part)
    return whole


def _parse(content: bytes) -> tuple[Row, Record]:
    with np.load(io.BytesIO(content), allow_pickle=False) as file:
        header, columns = json.loads(file["header"].tobytes()), file["columns"]
    pairs = zip(header["names"], columns, strict=True)
    scalars = {name: array.array("d", column.tobytes()) for name, column in pairs}
    length = columns.shape[1] if scalars else 0
    events = [Event(*event) for event in header["events"]]
    return decode(header["amendment"]), Record(length, scalars, decode(header["arrays"]), events)
