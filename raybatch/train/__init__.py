"""Fine-tuning: an ensemble's members, a classifier's checkpoints, or a language model."""
