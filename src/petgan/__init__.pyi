from .errors import PetganError as PetganError
from .image import Image as Image
from .io.images import read_image as read_image
from .recon.correction_settings import CorrectionOptions as CorrectionOptions
from .recon.settings import Filter as Filter
from .recon.settings import Method as Method
from .sinogram import ScanInfo as ScanInfo
from .sinogram import Sinogram as Sinogram
from .workflows.cohort import Outcome as Outcome
from .workflows.cohort import reconstruct_cohort as reconstruct_cohort
from .workflows.demo import demo as demo
from .workflows.load import load_scan as load_scan
from .workflows.load_options import LoadOptions as LoadOptions
from .workflows.reconstruct import reconstruct as reconstruct
from .workflows.reconstruct_options import ReconstructOptions as ReconstructOptions
from .workflows.result import Result as Result

__version__: str
