# shellcheck shell=bash
# A small test runner for the suites that are shell scripts. Source it, call `check` for each test,
# and end with `summarize`. It provides $scratch, a directory that is removed at exit.

set -uo pipefail

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
passed=0 failed=0 skipped=0

# check DESCRIPTION COMMAND...: the command runs under `set -e`, and its trace is shown if it fails.
check() {
  local description=$1 status
  shift
  # Not the condition of an `if`, where bash ignores `set -e`.
  (
    set -ex
    "$@"
  ) >"$scratch/check.log" 2>&1 </dev/null
  status=$?
  if ((status == 0)); then
    echo "ok      $description"
    passed=$((passed + 1))
  else
    echo "FAILED  $description"
    tail -n 40 "$scratch/check.log" | sed 's/^/        /'
    failed=$((failed + 1))
  fi
}

# skip DESCRIPTION REASON
skip() {
  if [[ -n ${CI:-} ]]; then
    check "$1: CI may not skip it, but $2" false
  else
    echo "skipped $1: $2"
    skipped=$((skipped + 1))
  fi
}

# `set -e` ignores a command that is negated with `!`, but not this.
fails() { ! "$@"; }

# summarize SUITE
summarize() {
  local summary="$1: $passed passed, $failed failed"
  ((skipped == 0)) || summary+=", $skipped skipped"
  echo "$summary"
  ((failed == 0 && passed > 0))
}
