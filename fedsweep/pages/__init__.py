"""Pages, figures and tables for people to read, as reports and statements both use them."""
