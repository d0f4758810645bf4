"""Gateway tenants: a VLAN, a VRF, a SID and routes, closed against every other tenant."""
