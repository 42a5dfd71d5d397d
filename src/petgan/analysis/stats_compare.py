from petgan.analysis.paired import compare_methods as compare_methods
