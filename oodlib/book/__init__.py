"""The site build, notebook execution and parameters, sweeps and benchmarking."""
