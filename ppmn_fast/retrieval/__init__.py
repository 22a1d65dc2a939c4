"""Evaluation, indexes, search, explanation and export."""
