"""Projection, noise, corrections and rebinning."""
