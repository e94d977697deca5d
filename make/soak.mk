# `make soak` runs 20 chaos seeds of 30 s. `make soak SEEDS=1 LENGTH=900` runs one for 15 minutes.
# Seeds 1, 2, 5, 6, 9, 10, ... run with an archive.
# `make soak-flood` runs one seed without a rate limit, until podgc has deleted DELETIONS pods.
FIRST_SEED ?= 1
SEEDS ?= 20
LENGTH ?= 30
DELETIONS ?= 100000
ETCD ?= 3.4

.PHONY: soak soak-flood

soak: $(READY)
	SOAK_FIRST_SEED=$(FIRST_SEED) SOAK_SEEDS=$(SEEDS) SOAK_SECONDS=$(LENGTH) \
		$(PYTEST) --etcd $(ETCD) -raP tests/chaos -k 'not flood'

soak-flood: $(READY)
	SOAK_FIRST_SEED=$(FIRST_SEED) SOAK_DELETIONS=$(DELETIONS) \
		$(BIN)/pytest --etcd $(ETCD) -raP tests/chaos -k flood
