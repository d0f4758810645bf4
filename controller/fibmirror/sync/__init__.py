"""Brings a device's tables to the wanted entries: capacity, write order and adoption."""
