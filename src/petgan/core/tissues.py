"""Linear attenuation at 511 keV."""

AIR_PER_MM = 1e-4  # below this lie air and a CT's noise
WATER_PER_MM = 0.0096
BONE_PER_MM = 0.0143  # the skull's tables and the marrow between them, together
