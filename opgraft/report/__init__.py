"""What was found in a graph, what was grafted, and why the rest was left."""

from opgraft.report.report import Report, merged
from opgraft.report.sites import Site, sites_of

__all__ = ["Report", "Site", "merged", "sites_of"]
