"""The schemas of stored results, and their statistics, tables and reports. Imports neither torch nor a simulator."""
