"""What each command reads. The data is checked in full before any weights are fetched."""
