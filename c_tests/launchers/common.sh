# shellcheck shell=bash
# What the suites in this directory share. Source it in the checkout, with the build directory in $1.
source c_tests/checks.sh
source c_tests/launch.sh

checkout=$PWD
build=$(realpath "$1")
cd "$scratch" || exit

compile() {
  "$@" -Wall -Wextra -Werror "$checkout/c_tests/launchers/launched.c" -I"$checkout/include" \
    -L"$build/lib" -lphoton -Wl,-rpath,"$build/lib"
}

compiles() {
  compile cc -o plain
  compile mpicc.openmpi -DWITH_MPI -o with-openmpi
  compile mpicc.mpich -DWITH_MPI -o with-mpich
  ldd plain | fails grep -E 'lib(mpi|pmi)'
}

# closes COUNT RANKS COMMAND...: so many ranks close so many rings, and the command prints nothing else.
closes() {
  "${@:3}" | sort | uniq -c | tee rings.log
  seq -f "$(printf %7d "$1") ring %g/$2" 0 $(($2 - 1)) | sort | diff - rings.log
}

# refuses WORDS COMMAND...: the command fails before any deadline, and says this.
refuses() {
  local status=0
  "${@:2}" >refusal.log 2>&1 || status=$?
  cat refusal.log
  ((status != 0 && status != 124 && status != 137))
  grep -F "$1" refusal.log
}
