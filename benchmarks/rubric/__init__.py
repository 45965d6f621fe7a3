"""Measures a rubric model on local weights."""
