"""A run: plan, shard, infer, fit, score, report, a file each. `run.py` reads top to bottom."""
