"""From a vertical sweep's stored scores to awards, figures and its report."""
