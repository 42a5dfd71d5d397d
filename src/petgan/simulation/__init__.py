"""Phantoms, acquisition and artefacts."""
