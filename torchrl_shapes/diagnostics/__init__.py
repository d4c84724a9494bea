"""`check`: one small function for each kind of finding, and the report."""

from .report import Finding, Report
from .run import check
