"""Tables whose columns are dealt to parties, each paid by the nucleolus."""
