"""The regression gate behind `bench check`."""
