"""The runners that take rows through a model with torch, a batch at a time."""
