"""The `race` and `eps-sweep` attacks, and the search engine that they share. docs/race.md defines the terms."""
