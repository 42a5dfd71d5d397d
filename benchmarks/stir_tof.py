"""Run with STIR's own Python: the seconds of a forward and a back projection of all of an mCT's TOF sinogram.

One subset of 42 is timed, twice, since STIR keeps its matrix; the faster pass is scaled to the whole.
"""

import time

import stir

SUBSETS = 42

scanner = stir.Scanner.get_scanner_from_name("Siemens mCT")
sampling = stir.ProjDataInfo.construct_proj_data_info(scanner, 11, 49, 168, 400, False, 1)
exam = stir.ExamInfo()
data = stir.ProjDataInMemory(exam, sampling)
image = stir.FloatVoxelsOnCartesianGrid(
    exam, sampling, 1, stir.FloatCartesianCoordinate3D(0, 0, 0), stir.IntCartesianCoordinate3D(-1, 121, 121)
)
image.fill(1)
pair = stir.ProjectorByBinPairUsingProjMatrixByBin(stir.ProjMatrixByBinUsingRayTracing())
pair.set_up(sampling, image)
seconds = []
for _ in range(2):
    start = time.perf_counter()
    pair.get_forward_projector().forward_project(data, image, 0, SUBSETS, False)
    pair.get_back_projector().back_project(image.clone(), data, 0, SUBSETS)
    seconds.append(time.perf_counter() - start)
print(SUBSETS * min(seconds))
