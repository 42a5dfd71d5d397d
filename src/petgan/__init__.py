"""PET reconstruction with a Modular GAN, beside FBP, OSEM and OSEM-PSF."""

__version__ = "0.1.0"
