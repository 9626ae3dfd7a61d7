"""Self-contained HTML reports. They request nothing, and show no image or path unless asked to."""

from fedwin.results.report.site import write_site_report

__all__ = ["write_site_report"]
