"""Runs a user's own PTF tests on their own P4, with our suite beside them."""
