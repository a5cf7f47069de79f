"""A loaded network at work: beam search, attention, caches, and members in lock step."""
