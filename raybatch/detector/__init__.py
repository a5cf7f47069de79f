"""A fitted detector: from pass results to scores, and how it is stored."""
