import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.testing import assert_array_equal

from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from raybatch.runners.samples import SAMPLES
from raybatch.scores import SCORES, column_names, ranking

ROOT = Path(__file__).parents[2]


def test_each_score_needs_only_the_pass_that_it_reads():
    def needing(wanted):
        return [name for name, score in SCORES.items() if score.needs == (wanted,)]

    assert needing(ENCODER) == ["md_enc", "rde_enc"]
    assert needing(DECODER) == ["md_dec", "rde_dec", "usp", "msp", "nsp", "entropy"]
    assert needing(SAMPLES) == ["bleuvar"]


def test_usp_is_ranked_by_log_p_where_it_has_rounded_to_1():
    table = pa.table({"usp": [1.0, 1.0, None], "log_p": [-900.0, -800.0, None]})
    assert column_names("usp") == ["usp", "log_p"]
    assert_array_equal(ranking("usp", table), [900, 800, np.nan])


def test_other_scores_are_ranked_by_their_own_column():
    table = pa.table({"md_enc": pa.chunked_array([[1e300, None], [2.0]])})
    assert column_names("md_enc") == ["md_enc"]
    assert_array_equal(ranking("md_enc", table), [1e300, np.nan, 2])


def test_scoring_with_a_saved_density_imports_no_heavy_library():
    program = (
        "import sys, numpy as np; from raybatch.scores.density import Density\n"
        "print(Density(np.zeros(2), np.eye(2)).distance(np.array([[3, 4]]))[0])\n"
        "print({'sklearn', 'scipy', 'sacrebleu', 'torch', 'ray', 'pydantic'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert printed.split() == ["25.0", "set()"]


def test_the_reference_page_describes_every_score():
    page = (ROOT / "docs" / "reference" / "scores.md").read_text(encoding="utf-8")
    names = {name.removeprefix("pe_").removeprefix("ep_") for name in SCORES}
    assert {name for name in names if f"`{name}`" not in page} == set()


def test_the_page_on_adding_a_pass_shows_the_real_one():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert (ROOT / "raybatch" / "runners" / "encoder.py").read_text() in page
