"""The frames of one scan as its methods take them: fully 3D where the data and the method allow, or as 2D stacks."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, cast

from petgan.core.data import ProjectionData
from petgan.core.errors import PetganError
from petgan.core.sinogram import Sinogram, Totals
from petgan.corrections.scan import Rebinning, Scan
from petgan.io.frame_store import FrameStore

if TYPE_CHECKING:
    from petgan.corrections.motion.moving import Moving
    from petgan.operators.support import Support

Bed: TypeAlias = "Sinogram | ProjectionData | Moving"
_HELD_BYTES = 1 << 30  # of 3D data; frames beyond them are read again when they are needed


class Frames:
    """Each frame and bed is read once. `volumes` says whether any method could take 3D data."""

    def __init__(self, scan: Scan, rebinning: Rebinning, volumes: bool, spill: Path | None) -> None:
        self.scan, self.count, self.beds = scan, len(scan), scan.beds
        self.totals: dict[tuple[int, int], Totals | None] = {}  # filled as the frames are read
        self.supports: dict[tuple[int, int], Support | None] = {}  # as far as they have been sought
        self._rebinning, self._volumes = rebinning, volumes and rebinning in (Rebinning.AUTO, Rebinning.NONE)
        self._stacks, self._stored = FrameStore[Sinogram](spill), set[tuple[int, int]]()
        self._held: dict[tuple[int, int], ProjectionData] = {}
        self._spill = spill
        self._replaced: Sequence[ProjectionData | Moving] | None = None
        self._bare: dict[int, ProjectionData] = {}  # the last one

    def bare(self, frame: int) -> ProjectionData:
        """A frame of the first bed, for corrections that decide its attenuation map, and so its scatter."""
        if frame not in self._bare:
            self._bare = {frame: (data := self.scan.data(frame, bare=True))}
            if (frame, 0) not in self.totals:
                self.totals[frame, 0] = data.totals() if data.totals else None
        return self._bare[frame]

    def replace(self, frames: Sequence[ProjectionData | Moving]) -> None:
        """Put corrected frames, of one bed each, in the place of the measured ones."""
        self.count, self._replaced, self.supports = len(frames), frames, {}
        self._held, self._stacks, self._stored = {}, FrameStore[Sinogram](self._spill), set()

    def bed(self, frame: int, bed: int = 0, *, stack: bool = False, keep: bool = False) -> Bed:
        """`keep` holds it for a later call."""
        key, number = (frame, bed), frame * self.beds + bed
        if key in self._stored:
            return self._stacks.get(number)
        data: Bed = self._held.get(key) or (self._replaced[frame] if self._replaced else self.scan.data(frame, bed))
        if isinstance(data, ProjectionData):
            if not self._replaced and key not in self.totals:
                self.totals[key] = data.totals() if data.totals else None
            if self._volumes and data.needs_volume:
                if keep and len(self._held) * self._held_bytes(data) < _HELD_BYTES:
                    self._held[key] = data
                return self._stack(data) if stack else data
            if data.needs_volume and data.layout.is_3d:  # so that all methods share one outline, and so one grid
                self.support(frame, bed, data)
            data = self._stack(data)
        elif not isinstance(data, Sinogram):
            self.supports[key] = data.support
            if self._volumes and data.first.needs_volume and not stack:
                return data
            data = data.stack(self._stack)
            keep &= not stack
        if keep:
            self._stacks.put(number, data, 3 * data.values.nbytes)  # with its two terms
            self._stored.add(key)
        return data

    def support(self, frame: int, bed: int, data: Bed) -> Support | None:
        from petgan.operators.support import find_support
        from petgan.recon.volume import support_of

        if (frame, bed) not in self.supports:
            self.supports[frame, bed] = (
                support_of(data) if isinstance(data, ProjectionData) else find_support(cast(Sinogram, data))
            )
        return self.supports[frame, bed]

    def _held_bytes(self, data: ProjectionData) -> float:
        """List mode keeps its events, and a sinogram its segments. Each bed also has its own factors."""
        geometry, totals = data.geometry, data.totals() if data.totals else None
        whole = 4 * data.layout.planes * geometry.views * geometry.bins
        prompts = 4 * totals.prompts if totals and self.scan.listmode else whole
        return prompts + whole * (2 * geometry.planes / data.layout.planes + (self.beds > 1))

    def _stack(self, data: ProjectionData) -> Sinogram:
        if self._rebinning == Rebinning.NONE and data.layout.is_3d:
            cause = "this method works on 2D stacks" if data.events else "these data are not counts"
            raise PetganError(f'{self.scan.path}: {cause}, so they must be rebinned. Leave out `rebinning="none"`.')
        return self.scan.rebinned(data)
