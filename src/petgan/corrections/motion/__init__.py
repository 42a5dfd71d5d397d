"""Head motion, found in the emission data."""
