"""New kinds of rows: the regions in which a dataset is denser than the in-domain rows."""

VERSION = 1  # raise it whenever the same rows would give other points
PERMUTATIONS = 999  # that the best region is tested against
