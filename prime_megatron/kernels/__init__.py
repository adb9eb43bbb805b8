"""The hot paths. Each has a plain torch twin, which the fused versions are tested and checked against."""
