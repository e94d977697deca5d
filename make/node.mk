NODE_TOOLS := build/node/tools
NODE_PACKAGES := buildah busybox-static containerd containernetworking-plugins iproute2 runc

.PHONY: test-node apt-lists

# Requires root on Debian. Installs nothing: `rm -rf build/node` removes the tools and image layers.
test-node: $(READY) apt-lists $(STAND_IN_BASE) $(NODE_TOOLS)
	$(BIN)/pytest -m system tests/node

apt-lists:
	@apt-cache show debootstrap >/dev/null 2>&1 || apt-get update

# Unpacks the packages and their missing dependencies. Installing them would start containerd.
$(NODE_TOOLS):
	rm -rf $@.part && mkdir -p $@.part
	cd $@.part && apt-get download $(NODE_PACKAGES) $$(apt-get install --simulate \
		--no-install-recommends $(NODE_PACKAGES) | awk '/^Inst/ {print $$2}')
	cd $@.part && for deb in *.deb; do dpkg-deb --extract $$deb . && rm $$deb || exit; done
	mv $@.part $@
