"""Frozen values that carry their geometry: scanners, projection data and images."""
