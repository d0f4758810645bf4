"""Declares the contract between the translation and the targets: tables, actions and reasons."""
