"""Linear attenuation at 511 keV."""

WATER_PER_MM = 0.0096
BONE_PER_MM = 0.0143  # the skull's tables and the marrow between them, together
