"""The study of vertical payouts over many datasets and seeds, with its analysis and report."""
