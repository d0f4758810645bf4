"""Reads the nftables ruleset from raw netlink, which unlike JSON keeps iptables-nft's matches."""
