"""Does all the talking with the kernel: netlink codecs, dumps, events and settings."""
