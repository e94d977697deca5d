.PHONY: bench

# BENCH is passed as the arguments. `make bench BENCH=--help` lists them.
bench: $(READY)
	$(BIN)/python -m benchmarks $(BENCH)
