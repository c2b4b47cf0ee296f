PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
CARGO ?= cargo
OBJCOPY ?= objcopy

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
MAJOR := $(firstword $(subst ., ,$(VERSION)))
SONAME := libtmq.so.$(MAJOR)
SYSTEM_LIBS := -lpthread -ldl -lm
TARGET := $(or $(CARGO_TARGET_DIR),target)
RELEASE := $(TARGET)/release
DIST := $(TARGET)/dist
SOURCES := Cargo.toml Cargo.lock $(shell find src -type f)

.PHONY: all install uninstall erlang nif bench bench-erlang header test test-erlang test-install tools lint loom sanitize fuzz soak
.DELETE_ON_ERROR:

all: $(DIST)/libtmq.a $(DIST)/libtmq.so.$(VERSION)

# A file of its own, so that `sudo make install` after `make` does not need cargo.
$(DIST)/cargo.a: $(SOURCES)
	$(CARGO) build --release --locked
	mkdir -p $(DIST)
	cp $(RELEASE)/tmq $(DIST)/tmq
	cp $(RELEASE)/libtmq.a $@

# One object that exports tmq_* alone, so that it can be linked beside any other Rust library.
$(DIST)/tmq.o: $(DIST)/cargo.a include/tmq.h
	$(LD) -r --gc-sections --force-group-allocation -S -o $@ $< \
		$$(grep -v '^ *\(//\|\*\)' include/tmq.h | grep -o 'tmq_[a-z_]*(' | sed 's/\(.*\)(/-u \1/')
	$(OBJCOPY) --wildcard --keep-global-symbol='tmq_*' --remove-section=.llvmbc --remove-section=.llvmcmd $@

$(DIST)/libtmq.a: $(DIST)/tmq.o
	rm -f $@
	$(AR) rcs $@ $<

$(DIST)/libtmq.so.$(VERSION): $(DIST)/tmq.o
	$(CC) -shared -Wl,-soname,$(SONAME),--gc-sections,-z,defs,-z,relro,-z,now $(LDFLAGS) -o $@ $< $(SYSTEM_LIBS)

FILL = sed -e 's|@PREFIX@|$(abspath $(PREFIX))|' -e 's|@LIBDIR@|$(abspath $(LIBDIR))|' \
	-e 's|@INCLUDEDIR@|$(abspath $(INCLUDEDIR))|' -e 's|@VERSION@|$(VERSION)|' -e 's|@MAJOR@|$(MAJOR)|' \
	-e 's|@SONAME@|$(SONAME)|' -e 's|@SYSTEM_LIBS@|$(SYSTEM_LIBS)|' \
	-e "s|@LIBDIR_TO_INCLUDEDIR@|$$(realpath -ms --relative-to=$(LIBDIR) $(INCLUDEDIR))|"
FILLED = pkgconfig/tmq.pc cmake/tmq/tmqConfig.cmake cmake/tmq/tmqConfigVersion.cmake

install: all
	install -D -m 755 -t "$(DESTDIR)$(BINDIR)" $(DIST)/tmq
	install -D -m 644 -t "$(DESTDIR)$(INCLUDEDIR)" include/tmq.h include/tmq.hpp
	install -D -m 644 -t "$(DESTDIR)$(LIBDIR)" $(DIST)/libtmq.a
	install -m 755 -t "$(DESTDIR)$(LIBDIR)" $(DIST)/libtmq.so.$(VERSION)
	ln -sf libtmq.so.$(VERSION) "$(DESTDIR)$(LIBDIR)/$(SONAME)"
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/libtmq.so"
	for file in $(FILLED); do \
		$(FILL) bindings/c/$${file##*/}.in | install -D -m 644 /dev/stdin "$(DESTDIR)$(LIBDIR)/$$file" || exit; \
	done

uninstall:
	rm -f "$(DESTDIR)$(BINDIR)/tmq" "$(DESTDIR)$(INCLUDEDIR)/tmq.h" "$(DESTDIR)$(INCLUDEDIR)/tmq.hpp"
	cd "$(DESTDIR)$(LIBDIR)" && rm -f libtmq.a libtmq.so $(SONAME) libtmq.so.$(VERSION) $(FILLED)

ERLANG := bindings/erlang
TMQ_PROFILE ?= release

erlang: nif
	mkdir -p $(ERLANG)/ebin
	erlc -Werror -Wall +debug_info +warn_missing_spec_all -o $(ERLANG)/ebin $(ERLANG)/src/*.erl
	cp $(ERLANG)/src/tinymq.app.src $(ERLANG)/ebin/tinymq.app

# `install` replaces the file, where `cp` would overwrite it under a running VM.
nif:
	$(CARGO) build --locked --profile $(TMQ_PROFILE) --package tinymq_nif
	install -m 755 $(TARGET)/$(TMQ_PROFILE:dev=debug)/libtinymq_nif.so $(ERLANG)/priv/tinymq_nif.so

# About 40 minutes, with nothing else running. docs/performance.md has the results.
bench:
	scripts/install-peers
	$(CARGO) bench --locked --bench engine
	$(CARGO) bench --locked --bench inproc
	$(MAKE) bench-erlang
	$(CARGO) bench --locked --bench load

bench-erlang: erlang
	mkdir -p $(TARGET)/bench-erlang
	erlc -Werror -Wall -o $(TARGET)/bench-erlang benches/erlang/*.erl
	erl -noshell -pa $(ERLANG)/ebin $(TARGET)/bench-erlang -run tinymq_bench main

header:
	WRITE_HEADER=1 $(CARGO) test --test header

tools:
	scripts/install-tools

test: tools all erlang
	$(CARGO) test --locked
	$(MAKE) -j2 --output-sync loom sanitize test-erlang test-install

test-erlang test-install:
	unset MAKEFLAGS MFLAGS; tests/$(@:test-%=%).sh

lint: tools
	$(CARGO) fmt --all --check
	rustfmt --check --edition 2024 fuzz/targets/*.rs
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) clippy --locked --no-default-features -- -D warnings
	RUSTDOCFLAGS="-D warnings" $(CARGO) doc --locked --no-deps
	shellcheck -x .ci/run scripts/install-* scripts/unpack-debian tests/*.sh tests/support/*.sh
	scripts/check-imports
	target/tools/python/bin/ruff check --quiet --no-cache scripts scripts/check-imports tests
	target/tools/python/bin/mypy --strict --cache-dir $(TARGET)/mypy scripts scripts/check-imports
	npx --no-install eslint .
	npx --no-install tsc --checkJs --allowJs --noEmit --strict --target es2022 --module es2022 src/server/protocol/http/assets/*.js
	npx --no-install tsc --checkJs --allowJs --noEmit --strict --skipLibCheck --types node --target esnext --module nodenext tests/clients/resume/*.js tests/clients/slow/*.js
	erlc -Werror -Wall +strong_validation benches/erlang/*.erl
	test -f $(TARGET)/otp.plt || dialyzer --quiet --build_plt --output_plt $(TARGET)/otp.plt --apps erts kernel stdlib
	dialyzer --quiet --plt $(TARGET)/otp.plt -Wunmatched_returns -Werror_handling --src $(ERLANG)/src

# `make test` runs these side by side, and cargo and rustc warn of a job server that they cannot reach.
loom:
	unset MAKEFLAGS MFLAGS; RUSTFLAGS="--cfg tmq_loom" $(CARGO) test --locked --no-default-features --lib --target-dir $(TARGET)/loom models

# RUSTC_BOOTSTRAP lets the stable compiler take the sanitizer flag, so no second toolchain is needed.
sanitize:
	unset MAKEFLAGS MFLAGS; RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zsanitizer=address --cfg tmq_sanitize" $(CARGO) test --locked --no-default-features --test engine \
		--target $$(rustc --print host-tuple) --target-dir $(TARGET)/sanitize

FUZZ_SECONDS ?= 300

# `make -j2 fuzz` runs two targets at a time, and `make fuzz-http` just that one.
fuzz: $(patsubst fuzz/targets/%.rs,fuzz-%,$(wildcard fuzz/targets/*.rs))

fuzz-%:
	$(CARGO) fuzz --version || $(CARGO) install --locked cargo-fuzz
	mkdir -p fuzz/corpus/$*
	RUSTC_BOOTSTRAP=1 $(CARGO) fuzz run --fuzz-dir fuzz/.crate $* fuzz/corpus/$* fuzz/seeds/$* -- -max_total_time=$(FUZZ_SECONDS) -timeout=10 -max_len=2048

SOAK_SECONDS ?= 60
SOAK_CHANNELS ?= 1000

soak:
	$(CARGO) bench --locked --bench soak -- $(SOAK_SECONDS) $(SOAK_CHANNELS)
