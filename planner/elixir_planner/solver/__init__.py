"""Chooses the chunks, their placements and the blocks' modes."""
