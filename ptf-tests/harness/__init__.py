"""Provides the steps that cases are written in, and runs them against a data plane."""
