"""Replaces the wanted routes by fewer entries that give every address the same action."""
