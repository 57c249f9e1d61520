"""From a valuation to money: the statement, its page, its text and its verification."""
