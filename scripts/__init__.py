"""Maintenance scripts; none is part of the package."""
