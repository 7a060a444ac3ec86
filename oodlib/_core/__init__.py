"""Devices, argument validation, digests, atomic files and process ranks. Not public."""
