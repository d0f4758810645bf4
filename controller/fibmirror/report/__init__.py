"""Builds the API's answers from a snapshot of the controller, and changes nothing."""
