"""The largest job that a plan may describe."""

MAX_NPROC = 65_536


MAX_CHUNKS = 20_000


MAX_ACCUMULATION = 2**20


MAX_STATE_SLOTS = 64


MAX_DIMENSIONS = 64


MAX_CHUNK_NUMEL = 2**48
