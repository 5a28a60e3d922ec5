#!/usr/bin/env bash
# Checks the headers and the built libraries against Photon 1.1's ABI.
#
#   run.sh BUILD_DIRECTORY
# shellcheck disable=SC2317 # The tests are called through `check`.
cd "$(dirname "$0")/../.." || exit
source c_tests/checks.sh
export LC_ALL=C

here=c_tests/abi
lib=$(realpath "$1/lib")
strict=(-Wall -Wextra -Werror -Iinclude)

# One source file per header, because each must also compile alone.
headers_compile() {
  local header
  for header in include/*.h; do
    printf '#include <%s>\nint main(void) { return 0; }\n' "${header#include/}" |
      "$@" "${strict[@]}" -pedantic -Wundef -Wshadow -Wunused-const-variable -S -o /dev/null -
  done
}

compiles() { "$@" "${strict[@]}" -fsyntax-only; }

runs() {
  "$@" "${strict[@]}" -L"$lib" -lphoton -o "$scratch/program"
  LD_LIBRARY_PATH=$lib timeout 10 "$scratch/program"
}

headers_are_current() {
  ${CARGO:-cargo} run --quiet --package photon-headers -- "$scratch/include" "$scratch/reference.md"
  diff -ru include "$scratch/include"
  diff -u docs/reference.md "$scratch/reference.md"
}

exports_match() { nm --defined-only --extern-only "$@" | awk 'NF == 3 { print $3 }' | diff $here/exports.txt -; }

# mentions_every_function REGEX FILE...: the matches name all exports but the one that no header has.
mentions_every_function() {
  grep -ohP "$@" | sort -u | diff <(grep -vx photon_gettime_ $here/exports.txt) -
}

documents_every_function() {
  mentions_every_function '^### \Kphoton_\w+(?=\(\)$)' docs/reference.md
}

# By what the linker saw, since a name in the source may be in a comment or behind a macro.
suite_calls_every_function() {
  nm --dynamic --undefined-only "$lib/../conformance" | grep -oP ' \Kphoton_\w+' | sort |
    diff $here/exports.txt -
}

sweeps_spoil_every_function() {
  local sweeps=(c_tests/conformance/cases/*sweep.c)
  { grep -ohP 'photon_\w+(?=\()' "${sweeps[@]}" && grep -ohP '^ +X\(\K\w+' "${sweeps[@]}" | sed s/^/photon_/; } |
    sort -u | diff $here/exports.txt -
}

# forms_reach_the_library MPI COMPILER...: MPI is openmpi, mpich or none.
forms_reach_the_library() {
  local -a mpi=()
  case $1 in
    openmpi) read -ra mpi <<<"$(pkg-config --cflags --libs ompi-cxx)" ;;
    mpich) read -ra mpi <<<"$(pkg-config --cflags --libs mpich)" ;;
  esac
  [[ $1 == none ]] || mpi=(-DHAVE_MPI "${mpi[@]/#-I/-isystem}")
  "${@:2}" "${strict[@]}" -pedantic -Wundef -Wshadow $here/forms.c "${mpi[@]}" -o "$scratch/forms"
  timeout 10 "$scratch/forms"
}

dynamic_entries() { readelf --dynamic "$lib/libphoton.so" | sed -n "s/.*($1) *//p"; }
has_entry() { [[ $(dynamic_entries "$1") == *"$2"* ]]; }
has_no_entry() { [[ -z $(dynamic_entries "$1") ]]; }

needs_only_the_c_runtime() {
  has_entry NEEDED libc.so
  dynamic_entries NEEDED | fails grep -vE '\[(ld-linux.*|lib(c|dl|m|pthread|rt))\.so'
}

archive_keeps_the_destructor() {
  [[ $(ar t "$lib/libphoton.a") == photon.o ]]
  [[ $(readelf --sections --wide "$lib/libphoton.a") == *FINI_ARRAY* ]]
}

check "the headers and the reference are what \`make headers\` generates" headers_are_current
for compilers in gcc:g++ clang:clang++; do
  cc=${compilers%:*} cxx=${compilers#*:}
  check "$cc: each header compiles as C99" headers_compile "$cc" -x c -std=c99 -Wstrict-prototypes
  check "$cc: each header compiles as C11" headers_compile "$cc" -x c -std=c11 -Wstrict-prototypes
  check "$cxx: each header compiles as C++11" headers_compile "$cxx" -x c++ -std=c++11
  check "$cc: sizes, offsets and constants" compiles "$cc" $here/layout.c
  check "$cc: function signatures" compiles "$cc" $here/signatures.c
  check "$cc: attribute macros" runs "$cc" $here/attributes.c
  check "$cc: a C client" runs "$cc" -std=c99 $here/client.c
  check "$cxx: a C++ client" runs "$cxx" -x c++ -std=c++11 $here/client.c
  check "$cc: a client that defines HAVE_MPI but has no MPI" runs "$cc" -DHAVE_MPI $here/client.c
  for standard in c89 c99 c11 c2x; do
    check "$cc: window sizes and offsets are not cut in $standard" \
      runs "$cc" -std=$standard -Wconversion -Wno-sign-conversion $here/window_sizes.c
  done
  for standard in c++98 c++17; do
    check "$cxx: nor in $standard" runs "$cxx" -x c++ -std=$standard $here/window_sizes.c
  done
  for mpi in none openmpi mpich; do
    check "$cc, MPI $mpi: both forms in C99" forms_reach_the_library $mpi "$cc" -std=c99
    check "$cc, MPI $mpi: both forms in C11" forms_reach_the_library $mpi "$cc" -std=c11
    check "$cxx, MPI $mpi: both forms in C++11" forms_reach_the_library $mpi "$cxx" -x c++ -std=c++11
  done
done

check "the shared library exports what exports.txt lists" exports_match --dynamic "$lib/libphoton.so"
check "the static library shows the same and no more" exports_match "$lib/libphoton.a"
check "the headers declare the same" mentions_every_function '^(?!static)\w[\w ]*[ *]\Kphoton_\w+(?=\()' include/*.h
check "signatures.c covers the same" mentions_every_function '^(TAKES\(|RETURNS\([^,]*, )\K\w+' $here/signatures.c
check "docs/reference.md describes each" documents_every_function
check "the conformance suite calls each" suite_calls_every_function
check "and gives each bad arguments" sweeps_spoil_every_function
check "the soname is libphoton.so.0" has_entry SONAME '[libphoton.so.0]'
check "the symbols have no versions" has_no_entry VERDEF
check "the shared library needs only the C runtime" needs_only_the_c_runtime
check "it is bound when loaded" has_entry FLAGS_1 NOW
check "it is never unloaded" has_entry FLAGS_1 NODELETE
check "the static library cannot be linked without its destructor" archive_keeps_the_destructor
summarize abi
