"""Datasets of scripted or replayed demonstrations."""
