PROMTOOL := build/install/promtool
STAND_IN_BASE := build/install/base.tar
# Debian's Python is too old for podgc, so the test base image uses conda-forge's.
PYTHON_PREFIX = from podgc.demo.binaries import install; \
	print(install("python=$(file < .python-version)").parent)

.PHONY: manifests test-alerts test-image

# After a change to the chart, the dashboard or the policy's types.
manifests: $(READY)
	$(BIN)/python -m manifests.tools.render

# Needs Debian's package lists (apt-get update), but not root.
test-alerts: $(READY) $(PROMTOOL)
	$(BIN)/pytest -m system tests/integration/test_alerts.py

# Needs root on Debian.
test-image: $(READY) $(STAND_IN_BASE)
	command -v buildah && command -v runc || apt-get install -y buildah runc
	$(BIN)/pytest -m system tests/integration/test_image.py

# Unpacked, because installing the package would start a Prometheus service.
$(PROMTOOL):
	rm -rf $@.package && mkdir -p $@.package
	cd $@.package && { apt-get download promtool 2>/dev/null || apt-get download prometheus; }
	dpkg-deb --extract $@.package/*.deb $@.package
	mv $@.package/usr/bin/promtool $@
	rm -rf $@.package

# Replaces the python base image, so that the tests need no image registry. debootstrap gets a
# mount namespace, because it can leave its mounts behind when interrupted.
$(STAND_IN_BASE): .python-version | $(READY)
	rm -rf $@.root $@.package && mkdir -p $@.root $@.package
	cd $@.package && apt-get download debootstrap && dpkg-deb --extract *.deb .
	DEBOOTSTRAP_DIR=$(abspath $@.package)/usr/share/debootstrap unshare --mount \
		$@.package/usr/sbin/debootstrap --variant=minbase \
		--include=ca-certificates bookworm $@.root
	cp -a --no-clobber "$$($(BIN)/python -c '$(PYTHON_PREFIX)')/." $@.root/usr/local
	tar -C $@.root --exclude='*.deb' --exclude=__pycache__ --exclude='./dev/*' -cf $@.part .
	rm -rf $@.root $@.package
	mv $@.part $@
