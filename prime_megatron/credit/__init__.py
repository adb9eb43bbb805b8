"""Sources of credit: the interface that they share, and one file for each built-in one. Imports no torch."""
