"""The dashboard: plain files at `/`, and what they read under `/api/dashboard`. Private."""

from .data import DATA_PREFIX, data_routes
from .pages import page_routes

__all__ = ["DATA_PREFIX", "data_routes", "page_routes"]
