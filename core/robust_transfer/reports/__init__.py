"""Stored runs side by side: as a table, and as a self-contained page."""

from robust_transfer.reports.page import store_page

__all__ = ["store_page"]
