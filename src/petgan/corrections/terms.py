"""The correction files of one frame and bed, checked against the scan and brought to its planes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from petgan.core.data import BACKGROUND, Additive, Product, Uniform, direct_sum
from petgan.core.dead_bins import reciprocal
from petgan.core.errors import PetganError
from petgan.core.geometry import Array, SinogramGeometry
from petgan.core.segments import Layout, Reader, Segment, ones
from petgan.core.sinogram import Correction, Statistics, noted
from petgan.core.source import Counts, Delayeds, PlaneSums, Source, Sources, Thinning
from petgan.corrections import randoms
from petgan.corrections.rebinning import tilted
from petgan.corrections.survey import Survey
from petgan.io.scans.blocks import NOT_COUNTS
from petgan.io.scans.correction_files import DebugFolder, Term, bare_term, read_terms
from petgan.io.scans.options import LoadOptions

_DEBUG_FILES = {"norm": "norm3d_{:02d}.a", "acf": "acf_{:02d}.a", "randoms": "smoothed_rand_{:02d}.s"}
_CORRECTS = {
    "norm": {Correction.NORMALISATION},
    "acf": {Correction.ATTENUATION},
    "mu_map": {Correction.ATTENUATION},
    "background": {Correction.RANDOMS, Correction.SCATTER},
    "randoms": {Correction.RANDOMS},
    "scatter": {Correction.SCATTER},
    "normalised_scatter": {Correction.SCATTER},
}
IN_COUNTS = ("background", "randoms", "scatter")
_ADDITIVE = {
    "background": BACKGROUND,
    "randoms": Correction.RANDOMS,
    "scatter": Correction.SCATTER,
    "normalised_scatter": Correction.SCATTER,
}


def check_once(source: Source, options: LoadOptions) -> None:
    """Refuse an option whose correction the data already hold, or that comes too late."""
    done = source.info.corrections
    for name, corrects in _CORRECTS.items():
        if not (path := getattr(options, name, None)):
            continue
        if twice := sorted(corrects & done):
            other = ", or give `randoms` or `scatter` alone" if name == "background" else ""
            raise PetganError(f"{source.path}: already corrected for {twice[0]}. Leave out `{name}`{other}.")
        if name in IN_COUNTS and (scaled := sorted(done - _CORRECTS["background"])):
            raise PetganError(
                f"{path}: is in counts, but the scan is already corrected for {scaled[0]}. Give raw data."
            )
    if options.e7_folder and done:
        raise PetganError(f"{source.path}: already corrected for {min(done)}. Give `e7_folder` the raw sinogram.")
    if options.ring_pairs and Correction.NORMALISATION in done:
        raise PetganError(f"{source.path}: already normalised, which covers the ring pairs. Leave out `ring_pairs`.")
    if source.imported and source.has_terms and (options.norm or options.e7_folder or options.ring_pairs):
        raise PetganError(f"{source.path}: its efficiencies were settled on import. Give that option to petgan import.")
    if options.calibration and Correction.CALIBRATION in done:
        raise PetganError(f"{source.path}: already calibrated. Leave out `calibration`.")


def _pick(name: str, terms: list[Term], sources: Sources, frame: int, bed: int) -> Term:
    """Corrections that come as a set are in the order of the scan's file."""
    beds = sources.order[frame]
    if len(terms) == len(sources.listed):
        return terms[beds[bed]]
    if name not in IN_COUNTS and len(terms) == len(beds):
        return terms[sorted(beds).index(beds[bed])]
    if name == "norm" and len(terms) == 1:
        return terms[0]
    each = "frame and bed" if name in IN_COUNTS else "bed"
    raise PetganError(f"{terms[0].path}: `{name}` needs a data set for each {each} of the scan. List them in a .mhdr.")


def _debug_terms(source: Source, options: LoadOptions, index: int, given: set[Correction]) -> dict[str, Term]:
    assert options.e7_folder
    folder = DebugFolder(options.e7_folder, 0 if source.listmode else index)
    paths: dict[str, Path | None] = {name: folder.file(pattern) for name, pattern in _DEBUG_FILES.items()}
    paths["normalised_scatter"] = folder.scatter
    if not any(paths.values()):
        raise PetganError(f"{folder.path}: it has no norm3d_{folder.index:02d}.a or the like. Run e7-tools with -d.")
    if source.listmode and options.frames:  # those two belong to e7's frame, not to these
        paths |= {"randoms": None, "normalised_scatter": None}
    return {name: bare_term(path, source) for name, path in paths.items() if path and not _CORRECTS[name] & given}


def named_terms(source: Source, options: LoadOptions, in_components: bool) -> dict[str, list[Term]]:
    paths = {name: getattr(options, name) for name in (*["norm"] * (not in_components), "acf", *IN_COUNTS)}
    return {name: read_terms(path, source, options) for name, path in paths.items() if path}


def find_terms(
    named: dict[str, list[Term]], options: LoadOptions, sources: Sources, frame: int, bed: int
) -> dict[str, Term]:
    """By the names of `_CORRECTS`. A file that is named outright wins over the debug folder's."""
    terms = {name: _pick(name, sets, sources, frame, bed) for name, sets in named.items()}
    if "scatter" in terms and Correction.ATTENUATION in terms["scatter"].corrections:
        raise PetganError(f"{options.scatter}: this scatter is corrected for attenuation. Give it in counts.")
    if "scatter" in terms and Correction.NORMALISATION in terms["scatter"].corrections:
        terms["normalised_scatter"] = terms.pop("scatter")
    if options.e7_folder:
        outright = [name for name in ("norm", "mu_map") if getattr(options, name)]
        given = corrected_by([*terms, *outright, *["scatter"] * (not options.scatter_correction)])
        terms |= _debug_terms(sources[frame][bed], options, sources.order[frame][bed], given)
    if (scatter := terms.get("normalised_scatter")) and not ("norm" in terms or options.norm):
        raise PetganError(f"{scatter.path}: this scatter is normalised, so the norm is needed too. Give `norm`.")
    return terms


def corrected_by(names: Iterable[str]) -> set[Correction]:
    return {kind for name in names for kind in _CORRECTS[name]}


def working_layout(source: Source, terms: dict[str, Term]) -> Layout:
    """The planes in which to correct: the scan's, unless a correction has a wider span or they fill the memory."""
    layout = source.layout
    for term in terms.values():
        if layout.is_3d and term.layout.is_3d and not set(layout.segments) <= set(term.layout.segments):
            layout = replace(layout, segments=term.layout.segments) if term.layout.holds(layout) else layout
    unhindered = layout is source.layout and (source.listmode or not terms)
    if unhindered and layout.planes > 2000 and source.span == 1 and source.plane_sums == PlaneSums.RING_PAIRS:
        return layout.spanned(source.scanner.span if source.scanner else 11)
    return layout


def _same_bins(first: SinogramGeometry, second: SinogramGeometry) -> bool:
    return first.bins == second.bins and np.allclose(first.s_mm, second.s_mm, rtol=0.025)


def _mismatch(term: Term, layout: Layout) -> PetganError:
    def sampling(of: Layout) -> str:
        shape = f"{of.planes} x {of.geometry.views} x {of.geometry.bins} bins of {of.geometry.bin_mm:.3g} mm"
        return shape + ("" if of.geometry.arc_radius_mm else ", arc-corrected")

    return PetganError(
        f"{term.path}: it has {sampling(term.layout)}, and the scan {sampling(layout)}. Give this scan's correction."
    )


def summed_to(term: Term, layout: Layout, read: Reader) -> Reader:
    """An additive quantity, counts or efficiency, in the segments of `layout`."""
    own = term.layout
    if own.geometry.shape != layout.geometry.shape or not _same_bins(own.geometry, layout.geometry):
        raise _mismatch(term, layout)
    if not own.is_3d and not layout.is_3d:
        return lambda segment: read(own.segments[0])
    if set(layout.segments) <= set(own.segments):
        return read
    if own.is_3d and layout.holds(own):
        return own.summed(read, layout)
    raise _mismatch(term, layout)


def norm_efficiency(term: Term, layout: Layout) -> Reader:
    def efficiency(segment: Segment) -> Array:
        norm = term.read(segment)
        sample = norm.ravel()[:: max(norm.size // 10_007, 1)]
        usual = np.percentile(sample[sample > 0], 25) if (sample > 0).any() else 1
        result = np.empty(norm.shape, np.float32)
        with np.errstate(divide="ignore", over="ignore"):
            for plane, multipliers in zip(result, norm, strict=True):  # each stays in the cache
                np.divide(np.float32(term.counts.blocks), multipliers, out=plane)
                # All bits are cleared in a dead bin, which STIR marks with a huge value.
                plane.view(np.int32)[...] *= (multipliers > 0) & (multipliers <= np.float32(1e6) * usual)
        return result

    return summed_to(term, layout, efficiency)


def _on_bins(values: Array, own: SinogramGeometry, wanted: SinogramGeometry) -> Array:
    if _same_bins(own, wanted):
        return values
    weights = [np.interp(wanted.s_mm, own.s_mm, unit, 0, 0) for unit in np.eye(own.bins)]
    return values @ np.array(weights, np.float32)


def acf_logarithms(term: Term, layout: Layout) -> Reader:
    """Line integrals of mu. Factors of other bins are interpolated, and those of direct planes alone are tilted."""
    own = term.layout
    if own.geometry.shape[:2] != layout.geometry.shape[:2]:
        raise _mismatch(term, layout)

    def logarithm(segment: Segment) -> Array:
        factors = term.read(segment) / np.float32(term.counts.blocks)
        if np.mean((factors > 0) & (factors < 0.95)) > 0.02 and np.mean(factors > 1.05) < 0.02:
            raise PetganError(f"{term.path}: its values are below 1, so they attenuate. Give `acf` their reciprocals.")
        if factors.max() > 1e9 or factors.max() <= 0:
            raise PetganError(f"{term.path}: its values are no attenuation correction factors. Check the option.")
        return _on_bins(np.log(np.where(factors > 0, factors, np.float32(1))), own.geometry, layout.geometry)

    if own.is_3d and layout.is_3d and set(layout.segments) <= set(own.segments):
        return logarithm
    central = replace(own, segments=tuple(s for s in own.segments if abs(s.ring_difference) <= 1))
    whole = own.direct.segments[0]
    total, planes = (central.summed(read, own.direct)(whole) for read in (logarithm, ones))
    return tilted(layout, total * reciprocal(planes))


def normalised_scatter(term: Term, layout: Layout) -> Reader:
    """Each direct plane serves all segments at its axial position."""
    if term.layout.is_3d:
        return summed_to(term, layout, term.read)
    if term.layout.geometry.shape != layout.geometry.shape or not _same_bins(term.layout.geometry, layout.geometry):
        raise _mismatch(term, layout)
    direct = cache(lambda: term.read(term.layout.segments[0]))
    return lambda segment: direct()[layout.positions(segment)]


def normalisation(source: Source, layout: Layout, norm: Term | None, found: Survey) -> Reader | None:
    """The norm, or else the gaps, and the ring pairs that each plane sums."""
    if source.has_terms:
        return None
    parts = [layout.cached(norm_efficiency(norm, layout))] if norm else []
    if not norm and found.gaps is not None:
        parts.append(Uniform(found.gaps[None]))
    if found.pairs or (not norm and layout.segments != source.layout.segments):
        parts.append(cache(source.layout.summed(found.pairs or ones, layout)))
    return Product(tuple(parts)) if parts else None


def survival(layout: Layout, logarithms: Callable[[], Reader]) -> Reader:
    """The share of pairs that attenuation spares. The line integrals are not made until it is read."""
    made = cache(logarithms)
    return layout.cached(lambda segment: np.exp(-made()(segment)))


def _in_tof_bin(term: Term, layout: Layout) -> Callable[[int], Array] | None:
    own = term.layout.tof
    if not layout.tof or term.counts.blocks != len(layout.tof.centres_mm):
        return None
    # A STIR file and a Siemens file store the same bins in different orders.
    stored = np.argsort((own or layout.tof).centres_mm)[np.argsort(np.argsort(layout.tof.centres_mm))]
    return lambda index: direct_sum(term.layout, term.counts.tof_bins[stored[index]])


def from_delayeds(source: Source, layout: Layout, delayeds: Delayeds, found: Survey) -> tuple[Additive, str]:
    """The randoms, which are even over the TOF bins, and a note."""
    if fitted := randoms.from_singles(layout, delayeds, source.scanner, found.block):
        return fitted, "Randoms come from crystal singles, fitted to the delayed counts."
    return randoms.smoothed(layout, delayeds, found.gaps), "Randoms come from the smoothed delayed counts."


def thinned(source: Source, thinning: Thinning) -> Source:
    """A sinogram with part of its counts. The terms that come with it follow."""
    if Correction.RANDOMS in source.info.corrections and not source.imported:
        raise PetganError(f"{source.path}: {NOT_COUNTS}")

    def read(target: Layout) -> Counts:
        whole = source.read(target)
        if not whole.thinned or whole.statistics == Statistics.PRECORRECTED:
            raise PetganError(f"{source.path}: {NOT_COUNTS}")
        part, share = whole.thinned(thinning), Uniform.of(thinning.share)
        return replace(
            whole,
            prompts=part.prompts,
            events=part.events,
            delayeds=part.delayeds,
            tof_bins=part.tof_bins,
            additive={name: replace(term, read=Product((term.read, share))) for name, term in whole.additive.items()},
            delayed_total=whole.delayed_total and whole.delayed_total * thinning.share,
        )

    return noted(replace(source, read=read, kept=source.kept * thinning.share), *thinning.notes)


def from_files(terms: dict[str, Term], layout: Layout, norm: Reader | None, kept: float) -> dict[str, Additive]:
    """The files describe all events, of which the share `kept` is used."""
    additive = {}
    for name, term in terms.items():
        if name in _ADDITIVE:
            parts = [summed_to(term, layout, term.read)] if name in IN_COUNTS else [normalised_scatter(term, layout)]
            parts += [norm] if norm and name not in IN_COUNTS else []
            parts += [Uniform.of(kept)] * (kept < 1)
            additive[_ADDITIVE[name]] = Additive(Product(tuple(parts)), _in_tof_bin(term, layout))
    return additive
