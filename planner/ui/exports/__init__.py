"""A plan as a file for people. No Streamlit is imported, so the command line writes these too."""

from planner.ui.exports.report import plan_html
from planner.ui.exports.table import plan_csv

__all__ = ["plan_csv", "plan_html"]
