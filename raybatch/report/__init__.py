"""From stored scores to the findings of `report.json`, and from those to a page and a terminal."""

from raybatch.report.schema import Findings, Report

__all__ = ["Findings", "Report"]
