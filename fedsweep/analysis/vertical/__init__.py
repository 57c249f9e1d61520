"""From a vertical sweep's stored scores to awards."""
