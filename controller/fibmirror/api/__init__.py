"""Serves the REST API, and provides its client."""
