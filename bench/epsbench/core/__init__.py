"""The plugin contracts, records, threat models and utilities that the harness and its plugins both use."""
