"""Rank groups and the collectives between them."""
