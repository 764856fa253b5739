"""Implementations of a frozen model behind the `Backend` interface. `runtime.selection` lists them."""
