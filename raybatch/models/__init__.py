"""Loading a checkpoint, and turning text into its inputs. Only `spec` needs no torch."""
