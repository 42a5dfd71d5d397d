"""Judging a reconstruction by the scan's own counts, with no truth."""
