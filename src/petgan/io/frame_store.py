"""The frames of a series, kept on disk once they would fill memory."""

from __future__ import annotations

import tempfile
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from petgan.core.image import Image

MEMORY_BYTES = 256 * 2**20


class FrameStore(Sequence[Image]):
    """Images on one grid. The overflow goes to a nameless file in `folder`, which even a kill does not leave behind."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._count = folder, 0
        self._held: list[Image] = []
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()  # the writers of a result read side by side

    def append(self, image: Image) -> None:
        if not self._held or (self._count + 1) * image.values.nbytes <= MEMORY_BYTES:
            self._held.append(image)
        else:
            self._at(self._count).write(np.ascontiguousarray(image.values, np.float32).data)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        number = range(self._count)[index]
        if isinstance(number, range):
            return [self[n] for n in number]
        if number < len(self._held):
            return self._held[number]
        first = self._held[0]
        with self._lock:
            values = np.frombuffer(self._at(number).read(first.values.nbytes), np.float32)
        return replace(first, values=values.reshape(first.values.shape))

    def _at(self, number: int) -> IO[bytes]:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - closed with the store
            weakref.finalize(self, self._file.close)
        self._file.seek((number - len(self._held)) * self._held[0].values.nbytes)
        return self._file
