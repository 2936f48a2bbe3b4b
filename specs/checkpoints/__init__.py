"""Checkpoint readers: metadata and tensor locations. Opening a checkpoint reads only its headers."""
