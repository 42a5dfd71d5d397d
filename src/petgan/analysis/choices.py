"""The choices that the statistics offer. Importing this imports nothing heavy."""

from enum import StrEnum


class Alternative(StrEnum):
    """What a test looks for in method minus reference."""

    TWO_SIDED = "two-sided"
    GREATER = "greater"
    LESS = "less"


class Pairing(StrEnum):
    SUBJECT = "subject"
    REGION = "region"  # each region of each subject is one pair


class Normalisation(StrEnum):
    """How an image is scaled before it meets the truth."""

    NONE = "none"
    MEAN = "mean"
    FIT = "fit"  # least squares


class Space(StrEnum):
    """Where a user's labels lie."""

    IMAGE = "image"
    MNI = "mni"
