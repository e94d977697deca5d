.PHONY: generated

# Regenerates the docs and examples that are derived from the code. A test fails if they drift.
generated: $(READY)
	$(BIN)/python -m tests.support.generated
