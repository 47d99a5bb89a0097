"""The engine: memory, transfers, collectives, and the executor that follows the schedule."""
