"""Readers of sinograms, list mode and correction files."""
