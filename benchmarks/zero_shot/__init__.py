"""Fitting the training-free localiser."""
