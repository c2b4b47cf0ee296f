#!/usr/bin/env bash
# Installs the project in each supported way, and uses it from outside the checkout.
set -Eeuo pipefail
# shellcheck source=tests/support/scratch.sh
source "$(dirname "$0")/support/scratch.sh"

prints_two_three() { [[ $("$@") == $'two\nthree' ]]; }
needs_shared_tmq() { [[ $(readelf -d "$1") == *'[libtmq.so.0]'* ]]; }
is_static() { [[ $(readelf -d "$1") != *libtmq* ]]; }
exports_only_tmq() { [[ $(nm --defined-only --extern-only --format=just-symbols "$@" | cut -c1-4 | sort -u) == tmq_ ]]; }

serves() {
    local line
    coproc SERVER { exec "$1" serve --listen 127.0.0.1:0 2>&1; }
    read -r -t 30 line <&"${SERVER[0]}"
    [[ $(redis-cli -p "${line##*:}" ping) == PONG ]]
    kill "$SERVER_PID"
    wait || true
}

cp "$checkout"/bindings/c/examples/{callbacks.c,price_feed.cpp} .

echo "cargo build: the libraries work where they are built"
make -s -C "$checkout" all
cc callbacks.c -I"$checkout/include" -L"$target/release" -ltmq -o built
LD_LIBRARY_PATH=$target/release prints_two_three ./built
exports_only_tmq -D "$target/release/libtmq.so"

echo "make install: into DESTDIR, then moved to PREFIX"
prefix=$scratch/prefix
make -s -C "$checkout" install PREFIX="$prefix" DESTDIR="$scratch/stage"
[[ ! -e $prefix ]]
mv "$scratch/stage$prefix" "$prefix"
exports_only_tmq -D "$prefix/lib/libtmq.so"
exports_only_tmq "$prefix/lib/libtmq.a"
serves "$prefix/bin/tmq"

echo "pkg-config: shared and static"
export PKG_CONFIG_PATH=$prefix/lib/pkgconfig
[[ "tmq $(pkg-config --modversion tmq)" == $("$prefix/bin/tmq" --version) ]]
read -ra flags < <(pkg-config --cflags --libs tmq)
cc callbacks.c "${flags[@]}" -o shared
needs_shared_tmq shared
LD_LIBRARY_PATH=$prefix/lib prints_two_three ./shared
read -ra flags < <(pkg-config --static --cflags --libs tmq)
cc callbacks.c "${flags[@]/#-ltmq/-l:libtmq.a}" -o static
is_static static
prints_two_three ./static

echo "CMake: shared and static"
cat >CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.16)
project(user C CXX)
set(CMAKE_CXX_STANDARD 17)
find_package(tmq 0.1 REQUIRED)
add_executable(callbacks callbacks.c)
add_executable(price_feed price_feed.cpp)
target_link_libraries(callbacks tmq::tmq)
target_link_libraries(price_feed tmq::tmq)
END
for static in OFF ON; do
    cmake -S . -B "$static" -DCMAKE_PREFIX_PATH="$prefix" -DTMQ_STATIC="$static" >/dev/null
    cmake --build "$static" >/dev/null
    prints_two_three "$static/callbacks"
done
needs_shared_tmq OFF/price_feed
is_static ON/price_feed

make -s -C "$checkout" uninstall PREFIX="$prefix"
[[ -z $(find "$prefix" ! -type d) ]]

# Unoptimised, and sharing the build folder: these test the packaging, not the compiler.
export CARGO_TARGET_DIR=$target

echo "cargo package"
(cd "$checkout" && cargo package --quiet --locked --allow-dirty --no-verify)
mkdir package
tar -xzmf "$CARGO_TARGET_DIR"/package/tinymq-"$(sed -n 's/^version = "\(.*\)"/\1/p' "$checkout/Cargo.toml")".crate -C package --strip-components 1
cargo install --quiet --debug --locked --path package --root from-package
serves from-package/bin/tmq

echo "cargo install --git"
snapshot repository
cargo install --quiet --debug --locked --git "file://$scratch/repository" --root from-git
serves from-git/bin/tmq

echo "--no-default-features: the engine alone"
(cd "$checkout" && cargo build --quiet --locked --no-default-features)
[[ $(cd "$checkout" && cargo tree --no-default-features --edges normal) != *mio* ]]
cc callbacks.c -I"$checkout/include" -L"$CARGO_TARGET_DIR/debug" -ltmq -o alone
LD_LIBRARY_PATH=$CARGO_TARGET_DIR/debug prints_two_three ./alone
