"""Turning the stored games of a sweep or a recording into the clients' shares and a payout."""
