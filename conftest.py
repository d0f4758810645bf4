pytest_plugins = ["guest.plugin", "rig.parallel", "pytester"]
