"""The commands. `podgc --help` imports all of them, so they import dependencies lazily."""
