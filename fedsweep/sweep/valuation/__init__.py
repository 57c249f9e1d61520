"""This package turns the stored games of a sweep or a recording into shares and a payout."""
