"""The frames of a series, kept on disk once they would fill memory."""

from __future__ import annotations

import pickle
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO, Generic, TypeVar

MEMORY_BYTES = 256 * 2**20
Frame = TypeVar("Frame")


class FrameStore(Generic[Frame]):
    """The overflow goes to a nameless file in `folder`, which no one else can open and no kill leaves behind."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._bytes = folder, 0
        self._held: dict[int, Frame] = {}
        self._offsets: dict[int, int] = {}
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()  # the writers of a result read side by side

    def put(self, number: int, frame: Frame, nbytes: int) -> None:
        self._bytes += nbytes
        if not self._held or self._bytes <= MEMORY_BYTES:
            self._held[number] = frame
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - closed with the store
            weakref.finalize(self, self._file.close)
        self._offsets[number] = self._file.seek(0, 2)
        pickle.dump(frame, self._file, pickle.HIGHEST_PROTOCOL)

    def get(self, number: int) -> Frame:
        if number in self._held or self._file is None:
            return self._held[number]
        with self._lock:
            self._file.seek(self._offsets[number])
            return pickle.load(self._file)
