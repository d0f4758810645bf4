"""Generates nftables and iptables rulesets, and compares what they do with whole conversations."""
