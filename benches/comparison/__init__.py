"""Runs verbline beside its peers. `cases` says what is compared, and the rest how."""
