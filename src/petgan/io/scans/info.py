from petgan.io.scans.registry import describe_file  # noqa: F401
