#!/usr/bin/env bash
# Copies a file to the example's block server and back, and compares all three.
#
#   block_copy.sh BUILD_DIRECTORY TRANSPORT
set -euo pipefail

programs=$1/programs
files=$(mktemp -d)
export PHOTON_TRANSPORT=$2 BLOCK_SECRET="of this test"

head -c 2500001 /dev/urandom >"$files/original"
head -c 3000000 /dev/zero >"$files/served"
coproc env --default-signal timeout 120 "$programs/block_server" "$files/served" 127.0.0.1
trap 'kill $COPROC_PID; rm -rf "$files"' EXIT
read -r -u "${COPROC[0]}" announcement

client() { timeout 60 "$programs/block_client" 127.0.0.1 "${announcement##* }" "$@"; }
client put "$files/original" | grep -F "Copied 2500001 bytes over $2"
client get "$files/copy"
cmp "$files/original" "$files/served"
cmp "$files/original" "$files/copy"
