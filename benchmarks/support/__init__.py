"""Baselines to compare with, and random weights and vocabularies for synthetic models."""
