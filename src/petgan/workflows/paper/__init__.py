"""The evaluation of Vashistha et al. (2024), redone on simulated scans."""
