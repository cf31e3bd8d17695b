"""Whole models, composed from the layers. `families/` has one small file for each kind of config."""
