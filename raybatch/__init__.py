"""Find the rows of a corpus that a text model was not built for."""

__version__ = "0.1.0"
