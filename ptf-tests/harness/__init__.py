"""What the cases are written in, and what runs them against a data plane."""
