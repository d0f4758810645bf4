"""What the kernel holds, as plain values. No I/O: `linux` fills it and `fib` reads it."""
