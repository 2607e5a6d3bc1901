"""Paths, checks and device helpers that every other layer shares."""
