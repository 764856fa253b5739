"""Options and studies, and their resolution into one immutable RunConfig."""
