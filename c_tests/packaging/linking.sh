# shellcheck shell=bash
# Tests of each way to get the library installed under $prefix into a program, for run.sh.
# shellcheck disable=SC2154 # run.sh sets the variables.
# shellcheck disable=SC2046 # pkg-config's output is meant to be split.

# ring_runs MPI COMMAND...: runs examples/mpi_ring.c on three ranks.
ring_runs() {
  launch "$1" 3 "${@:2}" | tee ring.log &&
    grep -x "All data went round a ring of 3 ranks intact." ring.log
}

needs_libphoton() { [[ $(readelf --dynamic "$1") == *'[libphoton.so.0]'* ]]; }

links_through_pkg_config() {
  "mpicc.$1" $(pkg-config --cflags --libs photon) "$checkout/examples/mpi_ring.c" -o ring
  [[ $(ldd ring) == *"$prefix/lib/libphoton.so.0 "* ]]
  ring_runs "$1" ./ring
}

replaces_another_library() {
  mkdir -p dummy
  sed 's/.*/int &(void) { return 2; }/' "$checkout/c_tests/abi/exports.txt" |
    cc -shared -fPIC -Wl,-soname,libphoton.so.0 -x c - -o dummy/libphoton.so.0
  "mpicc.$1" -I"$prefix/include" "$checkout/examples/mpi_ring.c" dummy/libphoton.so.0 \
    -Wl,--enable-new-dtags,-rpath,"$scratch/dummy" -o ring

  [[ $(ldd ring) == *"$scratch/dummy/libphoton.so.0 "* ]]
  fails ring_runs "$1" ./ring
  ring_runs "$1" env LD_PRELOAD="$prefix/lib/libphoton.so.0" ./ring
  ring_runs "$1" env LD_LIBRARY_PATH="$prefix/lib" ./ring
}

links_statically() {
  "mpicc.$1" -Wl,-Bstatic $(pkg-config --static --cflags --libs photon) -Wl,-Bdynamic \
    "$checkout/examples/mpi_ring.c" -o ring
  fails needs_libphoton ring
  ring_runs "$1" ./ring
}

fully_static_program_runs() {
  cc -static "$checkout/examples/demo.c" $(pkg-config --static --cflags --libs photon) -o demo
  fails needs_libphoton demo
  timeout --kill-after 5 60 "$prefix/bin/photon-run" -n 2 ./demo | grep "All data arrived intact"
  launch mpich 2 ./demo | grep "All data arrived intact"
  fails launch openmpi 2 ./demo >static.log
  grep "a fully static program cannot load" static.log
}

links_beside_another_rust_library() {
  local sources=$checkout/c_tests/packaging
  rustc --edition 2024 --crate-type staticlib "$sources/other_library.rs" -o other.a
  cc -I"$prefix/include" "$sources/two_libraries.c" "$prefix/lib/libphoton.a" other.a -o both
  timeout 60 ./both
  cc -I"$prefix/include" "$sources/two_libraries.c" other.a "$prefix/lib/libphoton.a" -o both
  timeout 60 ./both
}

info_runs() {
  timeout --kill-after 5 60 "$prefix/bin/photon-run" -n 2 "$prefix/bin/photon-info" --check |
    grep "moved its data intact"
}
