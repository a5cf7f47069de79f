"""The output folder: its manifest and claim, stored results by row key, and score files."""
