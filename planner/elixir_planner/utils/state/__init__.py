"""Records the state of Python objects and puts it back: after a trace, and around a block's recomputation."""
