"""Stored runs, their statistics, figures and reports, and experiment tracking."""
