# shellcheck shell=bash
# Moves a test script into a folder of its own, which is removed at the end with whatever it started.
checkout=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck disable=SC2034
target=$(realpath -m "${CARGO_TARGET_DIR:-$checkout/target}")
scratch=$(mktemp -d)
trap 'jobs -p | xargs -r kill; rm -rf "$scratch"' EXIT
trap 'echo "$0: line $LINENO failed" >&2' ERR
cd "$scratch" || exit

# Makes a git repository of the working tree, uncommitted changes included.
snapshot() {
    mkdir "$1"
    (cd "$checkout" && git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T -) | tar -x -C "$1"
    git -C "$1" init -q -b main
    git -C "$1" add .
    git -C "$1" -c user.name=test -c user.email=test@example.invalid commit -qm "A snapshot"
}
