from petgan.analysis.quality import measure_quality as measure_quality
