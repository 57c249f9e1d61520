"""From stored games to contributions, tables, figures, reports and payouts."""
