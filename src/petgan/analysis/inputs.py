from petgan.analysis.options import Reading as Reading
