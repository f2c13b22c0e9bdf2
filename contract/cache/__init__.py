"""The cache on disk, which saves a new process from tracing and compiling what another has."""
