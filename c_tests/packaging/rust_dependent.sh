# shellcheck shell=bash
# Tests of a crate that depends on this one by a git URL, for run.sh.
# shellcheck disable=SC2154 # run.sh sets the variables.

# The debug profile is the workspace's, so the dependencies that the unit tests built serve here.
dependent_cargo() {
  CARGO_INCREMENTAL=0 timeout 900 cargo "$@" --manifest-path dependent/Cargo.toml \
    --target-dir "$(dirname "$compiled_dependencies")"
}

# Cargo names its copies of a repository after this.
repository_name=photon-under-test-$$

forget_repository() { rm -rf "${CARGO_HOME:-$HOME/.cargo}"/git/{db,checkouts}/"$repository_name"-*; }

ring_builds_by_git_url() {
  mkdir -p "$repository_name" dependent/src/bin
  tar -xf dist/photon-*.tar.gz -C "$repository_name" --strip-components=1
  git -C "$repository_name" init --quiet
  git -C "$repository_name" add --all
  git -C "$repository_name" -c user.name=Test -c user.email=test@example.com commit --quiet -m Sources

  cp "$checkout/examples/ring.rs" dependent/src/bin/dependent-ring.rs
  # With the same versions of others' crates, a new release of one cannot fail this test.
  cp "$checkout/Cargo.lock" dependent
  cat >dependent/Cargo.toml <<TOML
[package]
name = "dependent"
edition = "2024"

[dependencies]
photon = { git = "file://$PWD/$repository_name" }

[profile.dev]
debug = "line-tables-only"
package."*".debug = false
TOML
  dependent_cargo build --bin dependent-ring

  local ring
  ring=$(dirname "$compiled_dependencies")/debug/dependent-ring
  grep libibverbs.so.1 "$ring"
  timeout 60 archive-prefix/bin/photon-run -n 3 "$ring" | grep -F "300 hops round a ring of 3"
}

dependent_sees_no_internals() {
  echo 'use photon::{abi, internals, sys}; fn main() {}' >dependent/src/bin/prying.rs
  fails dependent_cargo build --bin prying 2>prying.log
  grep 'unresolved import .photon::internals' prying.log
  [[ $(grep -c 'error.*: module .* is private' prying.log) == 2 ]]
}
