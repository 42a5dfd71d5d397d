"""Whole jobs, from files to files: the steps behind each command."""
