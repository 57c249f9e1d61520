"""Everything drawn or worded: pages, figures and statements."""
