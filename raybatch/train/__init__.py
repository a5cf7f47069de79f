"""Fine-tuning the members of an ensemble."""

from raybatch.train.members import Member
from raybatch.train.run import train

__all__ = ["Member", "train"]
