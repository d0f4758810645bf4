"""Linux as the control plane of P4 switches and XDP routers."""
