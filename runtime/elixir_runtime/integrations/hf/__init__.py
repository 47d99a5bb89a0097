"""`ElixirTrainer`, for Transformers."""
