"""SRv6. Linux looks a packet up again after each step; here the second lookup is made ahead."""
