"""Translates SRv6. Linux looks a packet up again after each step; here that is done in advance."""
