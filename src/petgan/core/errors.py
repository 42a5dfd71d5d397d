"""The one exception that users are meant to see."""


class PetganError(Exception):
    """Input that petgan cannot use. The message names the file or option, the cause and the remedy."""
