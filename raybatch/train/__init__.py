"""Fine-tuning: an ensemble's members, a classifier's checkpoints, or a language model."""

from raybatch.train.members import Member
from raybatch.train.run import train

__all__ = ["Member", "train"]
