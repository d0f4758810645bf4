"""Runs a command under the distribution's kernel, where the machine's own lacks a feature."""
