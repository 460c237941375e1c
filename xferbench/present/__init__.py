"""Results as tables, CSV and plots. Nothing here knows more than the result types."""
