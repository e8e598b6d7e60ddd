"""Tools built on the compiler: verification, calibration, search, chat and benchmarks."""
