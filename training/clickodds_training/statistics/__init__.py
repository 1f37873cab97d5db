"""Count statistics without label leakage, and the selection of feature crosses."""
