"""A released import path. The code is in `elixir_runtime.checkpoint`."""
