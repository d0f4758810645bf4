"""Everything that talks to the kernel: netlink codecs, dumps, events and settings."""
