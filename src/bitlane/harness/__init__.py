"""Checking and timing ops and models."""
