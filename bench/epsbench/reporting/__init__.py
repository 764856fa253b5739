"""Renders the results of `epsbench.analysis` as tables, figures and reports, and publishes them, without torch."""
