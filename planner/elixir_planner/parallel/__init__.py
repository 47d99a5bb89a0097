"""Runs an unmodified model with tensor or pipeline parallelism. The search traces it, and the runtime executes it."""
