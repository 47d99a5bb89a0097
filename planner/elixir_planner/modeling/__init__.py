"""What a training step is. The tracer and the runtime share these rules."""
