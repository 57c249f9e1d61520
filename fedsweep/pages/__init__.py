"""The HTML pages, figures and tables that both reports and payout statements are built from."""
