from petgan.analysis.regions.run import measure_regions as measure_regions
