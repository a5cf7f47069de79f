"""A run, from the job to the report. `run.py` reads top to bottom; the rest are its steps."""
