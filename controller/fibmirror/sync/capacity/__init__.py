"""What a device is given when its tables cannot hold all that is wanted."""
