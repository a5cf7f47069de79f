"""Findings from stored scores: metrics, drift, and the terminal's tables."""
