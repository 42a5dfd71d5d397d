"""Linear operators: projectors, blur and resampling."""
