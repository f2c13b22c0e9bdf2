"""Generated kernels: from a reducer's expressions to LLVM IR, and into XLA through its FFI."""
