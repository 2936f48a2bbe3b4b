"""Executes plans on a device: submission, uploads, readback and device arrays."""
