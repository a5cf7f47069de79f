"""The model passes, and what each one learns about a row.

This is the contract between `models`, which fills these arrays, `store`, which keeps them as
Arrow tables, and `scores`, which reads them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

FloatArray = NDArray[np.floating]
IntArray = NDArray[np.integer]
TextArray = NDArray[np.object_]


class Pass(StrEnum):
    ENCODER = "encoder"
    DECODER = "decoder"
    ENSEMBLE = "ensemble"
    SAMPLES = "samples"
    PROFILE = "profile"
    CHARACTERS = "characters"
    CLASSES = "classes"  # of the classifier's main checkpoint: the first seed's last epoch
    CLASS_DROPOUT = "class_dropout"  # of that checkpoint too
    EPOCHS = "epochs"
    LANGUAGE = "language"
    SENTENCE = "sentence"


@dataclass(frozen=True)
class Epoch:
    """`Pass.CLASSES` by another of the classifier's checkpoints. Both numbers count from 0."""

    seed: int
    epoch: int

    def __str__(self) -> str:
        return f"classes-{self.seed}-{self.epoch}"


Step = Pass | Epoch  # what is computed and stored as one


def pass_of(step: Step) -> Pass:
    return Pass.CLASSES if isinstance(step, Epoch) else step


@dataclass(frozen=True)
class PassResult:
    """Arrays whose first axis is the rows."""

    n_tokens: IntArray  # [rows], of the prompted input as the model saw it
    truncated: NDArray[np.bool_]  # [rows]

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        names = (f.name for f in fields(cls))
        return cls(**{n: np.concatenate([getattr(part, n) for part in parts]) for n in names})

    def to_table(self) -> pa.Table:
        return pa.table({f.name: to_arrow(getattr(self, f.name)) for f in fields(self)})

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        return cls(**{f.name: _to_numpy(table[f.name].combine_chunks()) for f in fields(cls)})


@dataclass(frozen=True)
class Encoded(PassResult):
    embedding: FloatArray  # [rows, width], float32: the encoder's pooled states


@dataclass(frozen=True)
class Hypotheses(PassResult):
    """A finished beam, in the order that the search ranks it: hypothesis 0 is the output.

    Sums and means run over a hypothesis's free tokens: its end token counts, the start token and
    tokens that the settings force do not. A place that the search left empty has length 0, log
    probability -inf, and 0 in every other field.
    """

    output: TextArray  # [rows]
    length: IntArray  # [rows, beams], L_b
    log_probability: FloatArray  # [rows, beams], log P(y_b) before any penalty or ban


@dataclass(frozen=True)
class Beam(Hypotheses):
    entropy: FloatArray  # [rows, beams], the mean next-token entropy
    embedding: FloatArray  # [rows, width], float32: the decoder's pooled states for hypothesis 0


@dataclass(frozen=True)
class EnsembleBeam(Hypotheses):
    """The beam that the members' mean distribution made; `log_probability` is under that mean.

    The last axis of the token values is the member weighting: 0 for the product of expectations
    (w_i = 1/M), 1 for the expectation of products (w_i ∝ P_i(y_<l)).
    """

    member_log_probability: FloatArray  # [rows, beams, members], log P_i(y_b)
    total_uncertainty: FloatArray  # [rows, beams, 2], the mean of H(Σ w_i p_i)
    data_uncertainty: FloatArray  # [rows, beams, 2], the mean of Σ w_i H(p_i)
    pairwise_divergence: FloatArray  # [rows, beams, 2], the mean of Σ w_i w_j KL(p_i ‖ p_j)


@dataclass(frozen=True)
class Samples(PassResult):
    outputs: TextArray  # [rows, samples], each decoded alone with dropout on


@dataclass(frozen=True)
class Profile(PassResult):
    """The input as the encoder sees it, from several sides. No pooling option changes it."""

    ids: NDArray[np.object_]  # [rows], bytes: the prompted input's tokens, as little-endian int32
    mean: FloatArray  # [rows, width], float32: the mean of the last layer's states
    end: FloatArray  # [rows, width], float32: the last token's state


@dataclass(frozen=True)
class Characters(PassResult):
    lost: TextArray  # [rows], the distinct characters that the model loses, in code point order
    lost_share: FloatArray  # [rows], of the row's characters, white space aside
    unpatched: TextArray  # [rows], those of `lost` for which a vocabulary had no substitute


@dataclass(frozen=True)
class Classes(PassResult):
    log_probability: FloatArray  # [rows, classes], float32, from one checkpoint


@dataclass(frozen=True)
class ClassSamples(PassResult):
    log_probability: FloatArray  # [rows, samples, classes], float32, each with dropout on


@dataclass(frozen=True)
class Epochs(PassResult):
    """Every checkpoint's `Classes`. Those are what is computed and stored, one by one."""

    log_probability: FloatArray  # [rows, seeds, epochs, classes]


@dataclass(frozen=True)
class Predicted(PassResult):
    log_probability: FloatArray  # [rows], float64: summed over the tokens that were predicted
    length: IntArray  # [rows], how many those are; at least 1


RESULT_TYPES: dict[Pass, type[PassResult]] = {
    Pass.ENCODER: Encoded,
    Pass.DECODER: Beam,
    Pass.ENSEMBLE: EnsembleBeam,
    Pass.SAMPLES: Samples,
    Pass.PROFILE: Profile,
    Pass.CHARACTERS: Characters,
    Pass.CLASSES: Classes,
    Pass.CLASS_DROPOUT: ClassSamples,
    Pass.EPOCHS: Epochs,
    Pass.LANGUAGE: Predicted,
    Pass.SENTENCE: Encoded,  # of unit length
}


def to_arrow(values: np.ndarray) -> pa.Array:
    """One Arrow value a row; further axes become fixed-size lists."""
    array = pa.array(values.reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _to_numpy(array: pa.Array) -> np.ndarray:
    shape = [len(array)]
    while pa.types.is_fixed_size_list(array.type):
        shape.append(array.type.list_size)
        array = array.flatten()
    return array.to_numpy(zero_copy_only=False).reshape(shape)
