"""Built-in architectures, loading of external models, and checks of a loaded model against clean images."""
