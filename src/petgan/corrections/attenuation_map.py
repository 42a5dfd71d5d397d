from petgan.corrections.mu_map import on_scanner_axes, to_per_cm  # noqa: F401
