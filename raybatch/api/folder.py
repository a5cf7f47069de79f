"""`raybatch.open`: an output folder's report and rows, and its view in a notebook."""

import datetime
from collections.abc import Iterable, Mapping
from typing import Any, cast

import pyarrow as pa
from markupsafe import Markup

from raybatch import files
from raybatch.commands.last_run import last_run, whole_report
from raybatch.commands.rows import read_rows
from raybatch.opening import reading
from raybatch.pipeline.reports import draw_page
from raybatch.report.render.page import with_timing
from raybatch.report.wording import counted, without_secrets
from raybatch.store.output import Output
from raybatch.text import one_line

Day = str | datetime.date | None

# The frame keeps the page's style and script apart from the notebook's. Viewers that remove frames
# still show the summary.
_VIEW = Markup(
    '<div><pre style="white-space: pre-wrap">{summary}</pre>'
    '<iframe title="raybatch report" sandbox="allow-scripts allow-modals" '
    'style="width: 100%; height: 40em; border: 1px solid #8884; resize: vertical" '
    'srcdoc="{page}"></iframe></div>'
)


class OutputFolder:
    """What the last finished run left in a folder. It follows the folder as runs change it."""

    def __init__(self, path: str) -> None:
        self._output = Output(files.absolute(path, "."))
        self._read()

    @property
    def report(self) -> dict[str, Any]:
        """What `report.json` holds."""
        if self._catalog.is_outdated():
            self._read()
        return cast(dict[str, Any], self._report)

    def rows(
        self,
        *,
        dataset: str | None = None,
        flagged: bool = False,
        new: bool = False,
        failed: bool = False,
        group: int | None = None,
        slice: str | Iterable[str] | Mapping[str, Any] = (),
        day: Day = None,
        since: Day = None,
        until: Day = None,
        sort: str | None = None,
        ascending: bool = False,
        top: int | None = None,
        retained: bool = False,
    ) -> pa.Table:
        """The rows that `raybatch rows` gives with the options of these names, most unusual first.

        `slice` is `"lang=fr"`, a list of such texts, or a mapping such as `{"lang": ["fr", "de"]}`.
        """
        filters = {name: value for name, value in locals().items() if name != "self"}
        return read_rows(self._output.root, **filters | {"slice": slice or ()})

    def __repr__(self) -> str:
        report = self.report
        lines = [f"{without_secrets(self._output.root)}, as of the run for {report['date']}"]
        if (state := self._output.manifest().get("state")) != "done":
            lines.append(f"A later run {'failed' if state == 'failed' else 'has not finished'}.")
        lines.append(verdict := report["verdict"]["sentence"])
        findings = (finding for finding in report["findings"] if finding["sentence"] not in verdict)
        lines += (f"- {finding['severity']}: {finding['sentence']}" for finding in findings)
        for name, figures in report["datasets"].items():
            counts = (
                f"{figures[k]:,} {k}" for k in ("flagged", "failed") if figures[k] is not None
            )
            lines.append(f"{name}: {counted(figures['rows'], 'row')}, {', '.join(counts)}")
        return "\n".join(map(one_line, lines))

    def _repr_html_(self) -> str:
        """The page is drawn anew, because a folder's own could hold any HTML."""
        summary = repr(self)
        page = with_timing(draw_page(self._report, self._catalog), self._report)
        return str(_VIEW.format(summary=summary, page=str(page)))

    def _read(self) -> None:
        with reading(self._output) as catalog:
            self._report, self._catalog = whole_report(last_run(catalog)), catalog
