"""Readers, dataset layouts, the prompt stream and the built-in tasks."""
