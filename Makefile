# The entry points. Every target that needs the tools sets them up first, and is safe to repeat.

PYTHON ?= /usr/bin/python3
P4C ?= p4c
CLANG ?= clang
PACKAGES ?= bird2 clang curl ethtool frr gcc git iproute2 iptables iputils-ping ipvsadm \
	keepalived libbpf-dev libc6-dev mininet nftables openssl pmacct procps prometheus python3-dev \
	python3-venv tcpdump traceroute

BIN := $(CURDIR)/.venv/bin
# Namespaces and BPF need root. PATH is kept so that BMv2 and p4c are still found.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo) env PATH="$(BIN):$(PATH):/usr/sbin:/sbin" \
	PYTHONDONTWRITEBYTECODE=$(if $(filter 0,$(shell id -u)),,1)

# Where the Python packages that are not installed with the product are imported from.
TOOL_FOLDERS := controller/tests linux-ref mininet p4src

XDP := controller/fibmirror/targets/xdp
WARNINGS := -Wall -Wextra -Werror
BPF_CFLAGS = -O2 -g -target bpf -mcpu=v3 -fno-strict-aliasing $(WARNINGS) -Ilinux-ref/xdp \
	-I/usr/include/$(shell $(CC) -print-multiarch)
XDP_HEADERS := $(wildcard linux-ref/xdp/*.h)
BUILDER := $(wildcard linux-ref/xdp/builder/*.c)
COMPRESSION := controller/fibmirror/sync/compression
BENCH_OBJECTS := $(patsubst %.c,%.o,$(wildcard linux-ref/bench/*.bpf.c))
C_FILES = $(shell find linux-ref $(COMPRESSION) -name '*.[ch]')

LAB_FLAGS = $(if $(LAB),--lab $(LAB)) $(if $(TARGET),--target $(TARGET)) \
	$(if $(TOPO),--topology $(TOPO)) $(if $(PCAP),--pcap) $(if $(LOG),--log) \
	$(if $(GUEST),--guest) $(if $(P4),--p4 $(P4)) $(if $(ENTRIES),--entries $(ENTRIES))
P4_FLAGS = --p4c $(P4C) $(if $(P4SRC),--source $(P4SRC)) $(if $(OUT),--out $(OUT))
# WORKERS=0 runs the tests in one process. LONG=1 adds the long tests, and LONG=only runs just those.
# The system tests wait for half of their time, so they get two workers for each of two cores.
check: WORKERS ?= 2
test: WORKERS ?= 4
PARALLEL = -n $(WORKERS) --dist loadgroup --no-loadscope-reorder
TIER = $(if $(filter only,$(LONG)),-m long,$(if $(filter-out 0,$(LONG)),--long))

.PHONY: setup packages native demo lab shell stop check test lint format p4 tofino bench soak \
	dpdk chaos failover urgency ptf xdp compressor wheel clean

# clang works on one core while pip, and then mypy, work on the other.
TOGETHER := --no-print-directory -j2

setup: packages
	@$(MAKE) $(TOGETHER) .venv/ready native

packages:
	@scripts/packages $(PACKAGES)

# Mininet comes from the system, because the one on PyPI lacks mnexec.
.venv/ready: pyproject.toml | packages
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[dev]'
	site=$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])') && \
		ln -sfn /usr/lib/python3/dist-packages/mininet $$site/mininet && \
		printf '%s\n' $(addprefix $(CURDIR)/,$(TOOL_FOLDERS)) > $$site/fibmirror-tools.pth
	touch $@

# p4runtime-shell pins a protobuf that the controller cannot use, so it lives apart.
.venv-shell/ready: | packages
	$(PYTHON) -m venv .venv-shell
	.venv-shell/bin/pip install -q p4runtime-shell
	touch $@

native: xdp compressor $(BENCH_OBJECTS)

xdp: $(XDP)/fibmirror.bpf.o $(XDP)/fibmirror.ct.bpf.o $(XDP)/fibmirror.portable.bpf.o \
	$(XDP)/libtrie.so $(XDP)/declarations.h

compressor: $(COMPRESSION)/libcompress.so

wheel: setup
	$(BIN)/pip wheel -q --no-deps --no-build-isolation --wheel-dir dist .
	@ls dist/*.whl

# What the controller hands to cffi: the shared headers, less the lines that cffi cannot read.
$(XDP)/declarations.h: linux-ref/xdp/constants.h linux-ref/xdp/layout.h linux-ref/xdp/builder/api.h
	grep -hv '^#' $^ > $@

$(XDP)/fibmirror.bpf.o: linux-ref/xdp/fibmirror.bpf.c $(XDP_HEADERS) | packages
	$(CLANG) $(BPF_CFLAGS) -c $< -o $@

$(XDP)/fibmirror.ct.bpf.o: linux-ref/xdp/fibmirror.bpf.c $(XDP_HEADERS) | packages
	$(CLANG) $(BPF_CFLAGS) -DWITH_CONNTRACK -c $< -o $@

$(XDP)/fibmirror.portable.bpf.o: linux-ref/xdp/fibmirror.bpf.c $(XDP_HEADERS) | packages
	$(CLANG) $(BPF_CFLAGS) -DPORTABLE -c $< -o $@

linux-ref/bench/%.bpf.o: linux-ref/bench/%.bpf.c $(XDP_HEADERS) \
		$(wildcard linux-ref/bench/*.h) | packages
	$(CLANG) $(BPF_CFLAGS) -c $< -o $@

linux-ref/bench/baselines.bpf.o: linux-ref/xdp/fibmirror.bpf.c

$(XDP)/libtrie.so: $(BUILDER) $(wildcard linux-ref/xdp/builder/*.h) $(XDP_HEADERS) | packages
	$(CC) -O2 -g -shared -fPIC -fno-semantic-interposition $(WARNINGS) -Ilinux-ref/xdp \
		$(BUILDER) -o $@

$(COMPRESSION)/libcompress.so: $(wildcard $(COMPRESSION)/c/*.[ch]) | packages
	$(CC) -O2 -g -shared -fPIC -fno-semantic-interposition $(WARNINGS) $(filter %.c,$^) -o $@

demo: setup
	$(AS_ROOT) python -m labs demo $(LAB_FLAGS)

lab: setup
	$(AS_ROOT) python -m labs open $(LAB_FLAGS)

shell: setup .venv-shell/ready
	$(AS_ROOT) python -m labs shell $(if $(ROUTER),--router $(ROUTER))

stop: .venv/ready
	$(AS_ROOT) python -m labs stop

check: packages
	@$(MAKE) $(TOGETHER) lint native
	$(BIN)/python -m pytest $(PARALLEL) controller/tests/unit $(PYTEST_FLAGS)

test: packages
	@$(MAKE) $(TOGETHER) lint native $(if $(shell command -v simple_switch_grpc),.venv-shell/ready)
	$(AS_ROOT) python -m pytest $(PARALLEL) $(TIER) $(PYTEST_FLAGS)

# The shell takes the values from its environment, so that a path may hold any character.
ptf: setup
	$(AS_ROOT) PYTHONPATH="$(CURDIR)/ptf-tests$${PYTHONPATH:+:$$PYTHONPATH}" python -m runner \
		$(if $(P4),--p4="$$P4") $(if $(ENTRIES),--entries="$$ENTRIES") \
		$(if $(TESTS),--tests="$$TESTS") $(if $(CASES),--cases="$$CASES") \
		$(if $(OUT),--out="$$OUT")

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)

format: .venv/ready
	$(BIN)/ruff check --fix-only -q
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_FILES)

p4: .venv/ready
	$(BIN)/python -m p4build bmv2 $(P4_FLAGS)

tofino: .venv/ready
	$(BIN)/python -m p4build tofino $(P4_FLAGS) $(if $(CHIP),--chip $(CHIP)) \
		$(if $(PROFILE),--profile $(PROFILE)) $(TOFINO_FLAGS)

# The benchmarks' peer. DPDK's package is only unpacked, since installing it brings udev and RDMA.
DPDK := build/dpdk
DPDK_LIBRARIES = $(DPDK)/usr/lib/$(shell $(CC) -print-multiarch)
dpdk: $(DPDK)/peer

$(DPDK)/unpacked: | packages
	scripts/packages $(if $(PACKAGES),libbsd-dev libnuma-dev)
	mkdir -p $(DPDK)
	cd $(DPDK) && apt-get -o APT::Sandbox::User="$$(id -un)" download -qq libdpdk-dev && \
		dpkg-deb --extract libdpdk-dev_*.deb . && rm libdpdk-dev_*.deb
	touch $@

$(DPDK)/peer: linux-ref/bench/dpdk.c $(DPDK)/unpacked
	$(CC) -O3 -march=native $(WARNINGS) -isystem $(DPDK)/usr/include/dpdk \
		-isystem $(DPDK)/usr/include/$(shell $(CC) -print-multiarch)/dpdk -include rte_config.h $< \
		-Wl,--whole-archive $(DPDK_LIBRARIES)/librte_mempool_ring.a -Wl,--no-whole-archive \
		-Wl,--start-group $(DPDK_LIBRARIES)/librte_*.a -Wl,--end-group -lbsd -lnuma -o $@

# Reading saved results needs no root.
ifneq ($(COMPARE)$(REPORT),)
bench: .venv/ready
	@$(BIN)/python -m bench.report $(if $(COMPARE),--compare "$(COMPARE)","$(REPORT)") $(BENCH_FLAGS)
else
bench: setup
	@$(MAKE) -s dpdk || echo "DPDK could not be built, so its rows will be left out."
	$(AS_ROOT) python -m bench $(if $(TABLE),--table $(TABLE)) \
		$(if $(filter-out 0,$(QUICK)),--quick) $(BENCH_FLAGS)
endif

ifneq ($(filter-out 0,$(NICS)),)
soak: setup
	$(AS_ROOT) python -m differential nics $(if $(MINUTES),--minutes $(MINUTES)) \
		$(if $(SEED),--seed $(SEED)) $(SOAK_FLAGS)
else ifneq ($(RULESETS),)
soak: setup
	$(AS_ROOT) python -m differential rulesets --rulesets $(RULESETS) \
		$(if $(TARGET),--target $(TARGET)) $(if $(SEED),--seed $(SEED)) $(SOAK_FLAGS)
else
soak: setup
	$(AS_ROOT) python -m differential soak $(if $(TARGET),--target $(TARGET)) \
		$(if $(SEED),--seed $(SEED)) $(if $(CHANGES),--changes $(CHANGES)) $(SOAK_FLAGS)
endif

chaos: setup
	$(AS_ROOT) python -m chaos $(if $(TARGET),--target $(TARGET)) $(if $(SEED),--seed $(SEED)) \
		$(if $(TABLE),--table $(TABLE)) $(CHAOS_FLAGS)

failover: setup
	$(AS_ROOT) python -m chaos.failover $(if $(TARGET),--target $(TARGET)) $(FAILOVER_FLAGS)

urgency: setup
	$(AS_ROOT) python -m chaos.urgency $(if $(TARGET),--target $(TARGET))

clean:
	rm -rf .venv .venv-shell build dist $(XDP)/*.o $(XDP)/*.so $(XDP)/*.h $(BENCH_OBJECTS) \
		$(COMPRESSION)/*.so
