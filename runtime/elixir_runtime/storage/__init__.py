"""Moves weights between the shards and files: pretrained folders, checkpoints and exports."""
