"""From stored games to numbers: contributions, frames and payouts."""
