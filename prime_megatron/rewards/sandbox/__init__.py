"""Isolation of generated code."""
