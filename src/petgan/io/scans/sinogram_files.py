from petgan.io.scans.registry import describe  # noqa: F401
