"""Hardware profiles as JSON, each marked as measured or taken from a datasheet."""
