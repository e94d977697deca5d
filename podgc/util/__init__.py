"""Text, times, label selectors and YAML. Knows nothing of pods."""
