"""The checks of `bench doctor`, which verify the runtime on the user's device."""
