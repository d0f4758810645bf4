"""Provisions a gateway's tenants. Each has a VLAN, a VRF, a SID and routes, and is isolated."""
