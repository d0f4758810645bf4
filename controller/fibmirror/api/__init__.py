"""The REST API: its server, its client and the address that they meet at."""
