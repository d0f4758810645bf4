pytest_plugins = ["guest.plugin", "pytester"]
