"""Reconstruction methods and artefact correction."""
