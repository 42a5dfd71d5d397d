"""Measurements on images: NEMA figures, brain regions, quality and paired tests."""
