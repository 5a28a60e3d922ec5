#!/usr/bin/env bash
# Builds each program in docs/tutorial.md, and checks that it prints what the page shows.
#
#   tutorial.sh BUILD_DIRECTORY
# shellcheck disable=SC2317 # The tests are called through `check`.
cd "$(dirname "$0")/.." || exit
source c_tests/checks.sh

build=$(realpath "$1")

# Each block of C becomes NAME.c, after its first line. The console block after it becomes NAME.console.
awk -v directory="$scratch" '
  /^```/ { language = substr($0, 4); is_first = 1; next }
  language == "c" && is_first { name = $2; sub(/\.c$/, "", name) }
  language == "c" || language == "console" { print >(directory "/" name "." language) }
  { is_first = 0 }
' docs/tutorial.md
cd "$scratch" || exit

builds() {
  # shellcheck disable=SC2046 # pkg-config's output is meant to be split.
  cc -Wall -Wextra -Werror "$1.c" -o "$1" \
    $(PKG_CONFIG_LIBDIR=$build/lib/pkgconfig pkg-config --cflags --libs photon)
}

# prints_what_is_shown NAME TRANSPORT
prints_what_is_shown() {
  local -a command
  read -ra command <"$1.console"
  PATH=$build/bin:$PATH PHOTON_TRANSPORT=$2 timeout --kill-after 5 60 "${command[@]:1}" >output 2>&1
  diff <(tail -n +2 "$1.console" | sort) <(sort output)
}

for source in *.c; do
  check "$source builds" builds "${source%.c}"
  for transport in shm tcp; do
    check "$source prints what is shown, over $transport" prints_what_is_shown "${source%.c}" $transport
  done
done
summarize tutorial
