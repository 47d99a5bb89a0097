"""Loads and exports the folders of Transformers and PEFT."""
