"""CPU kernels, written in Python and compiled by LLVM in some milliseconds each."""
