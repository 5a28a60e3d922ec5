# shellcheck shell=bash
# Tests of find_package(Photon), for run.sh.
# shellcheck disable=SC2154 # run.sh sets the variables.

# cmake_builds_against PREFIX: the project's own tests run its program, linked in each way.
cmake_builds_against() {
  local objects
  objects=$(mktemp -d -p "$scratch")
  cmake -S "$checkout/c_tests/packaging/cmake_project" -B "$objects" -DCMAKE_PREFIX_PATH="$1"
  cmake --build "$objects"
  [[ $(ldd "$objects/shared") == *"=> $1/"*"/libphoton.so.0 "* ]]
  fails needs_libphoton "$objects/static"
  (cd "$objects" && ctest --timeout 60 --output-on-failure) | grep "0 tests failed out of 2"
}

cmake_builds_after_a_move() {
  make_in archive install PREFIX="$scratch/before" INCLUDEDIR="$scratch/before/headers/photon"
  mv before "moved prefix"
  cmake_builds_against "$scratch/moved prefix"
}

# cmake_finds PREFIX ARGUMENT...: they are those of find_package.
cmake_finds() {
  local project
  project=$(mktemp -d -p "$scratch")
  printf '%s\n' "cmake_minimum_required(VERSION 3.19)" "project(finder NONE)" \
    "find_package(Photon ${*:2} REQUIRED PATHS \"$1\" NO_DEFAULT_PATH)" >"$project/CMakeLists.txt"
  cmake -S "$project" -B "$project/objects" 2>&1
}

cmake_checks_the_version() {
  local installed=$scratch/archive-prefix version wanted
  version=$("$installed/bin/photon-info" --version | cut -d ' ' -f 2)
  for wanted in "" 1 1.0 "$version EXACT" "0.5...$version" "1...<2"; do
    cmake_finds "$installed" "$wanted"
  done
  for wanted in 0.9 1.999 2 "1.0 EXACT" "1.0...<$version" "2...3"; do
    fails cmake_finds "$installed" "$wanted" >cmake.log
    grep "version: $version" cmake.log
  done
}

cmake_names_a_missing_file() {
  make_in archive install PREFIX="$scratch/incomplete"
  rm incomplete/include/photon.h
  fails cmake_finds "$scratch/incomplete" >cmake.log
  grep "incomplete/include/photon.h" cmake.log
}
