"""Commands that write the report and exports."""
