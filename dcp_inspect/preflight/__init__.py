"""Predict a load."""
