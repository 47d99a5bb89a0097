"""Process groups, and keeping the ranks' collectives in one order."""
