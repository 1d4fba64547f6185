"""Measuring deployments under load, and checking that two of them answer alike."""
