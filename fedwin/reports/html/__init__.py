"""Self-contained HTML reports. They request nothing, and show no image or path unless asked to."""

from fedwin.reports.html.run import write_run_report
from fedwin.reports.html.site import write_site_report
from fedwin.reports.html.study import write_study_report

__all__ = ["write_run_report", "write_site_report", "write_study_report"]
