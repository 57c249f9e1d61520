"""The public functions, which ``fedsweep`` exports."""
