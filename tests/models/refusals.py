import json
import re

import pytest

from raybatch.errors import JobError


def refused(*words):
    """Expects a JobError that has these words, in this order."""
    return pytest.raises(JobError, match="(?s)" + ".*".join(re.escape(str(w)) for w in words))


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
