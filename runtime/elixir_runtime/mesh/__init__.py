"""Runs a plan's tensor and pipeline dimensions around the engine, which has each rank's local model."""
