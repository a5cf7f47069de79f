"""Everything that touches torch. Only `spec` can be imported without it."""
