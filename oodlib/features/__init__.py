"""Backbones, feature extraction and the feature cache. Independent of the detectors."""
