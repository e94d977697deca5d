"""The policy and the scope: their types, parsing and matching."""
