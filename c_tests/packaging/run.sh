#!/usr/bin/env bash
# Builds and installs the project as a user does, outside the checkout, and uses what was installed.
#
#   run.sh CARGO_RELEASE_DIRECTORY
# shellcheck disable=SC2317 # The tests are called through `check`.
cd "$(dirname "$0")/../.." || exit
source c_tests/checks.sh
source c_tests/launch.sh
source c_tests/packaging/cmake.sh
source c_tests/packaging/deb.sh
source c_tests/packaging/installing.sh
source c_tests/packaging/linking.sh
source c_tests/packaging/man_pages.sh
source c_tests/packaging/rust_dependent.sh
source c_tests/packaging/system_packages.sh

checkout=$PWD
compiled_dependencies=$(realpath "$1")

# Nothing of the make that started us, or of the user's own installation, may help or hinder.
unset MAKEFLAGS MFLAGS MAKELEVEL CARGO_TARGET_DIR CARGO_BUILD_TARGET
unset PREFIX DESTDIR BINDIR LIBDIR INCLUDEDIR MANDIR VERBS
unset LD_LIBRARY_PATH LD_PRELOAD PKG_CONFIG_PATH CMAKE_PREFIX_PATH Photon_ROOT Photon_DIR
export LDCONFIG=true
cd "$scratch" || exit

# The project is built three times here, and nearly all of that time would go to optimizing it.
mkdir .cargo
printf '%s\n' '[profile.release]' 'opt-level = 0' 'lto = false' 'debug = false' >.cargo/config.toml

# check_installation ORIGIN: uses what was installed from there.
check_installation() {
  local origin=$1 mpi
  prefix=$scratch/$origin-prefix
  local -x PKG_CONFIG_LIBDIR=$prefix/lib/pkgconfig
  check "$origin: the expected files are installed" holds_an_installation "$prefix" lib
  for mpi in openmpi mpich; do
    check "$origin, $mpi: links through pkg-config" links_through_pkg_config $mpi
    check "$origin, $mpi: replaces another libphoton.so.0" replaces_another_library $mpi
    check "$origin, $mpi: links statically" links_statically $mpi
  done
  check "$origin: a fully static program runs, but for PMIx" fully_static_program_runs
  check "$origin: photon-info checks a job" info_runs
  check "$origin: links beside another Rust library" links_beside_another_rust_library
}

check "archive: builds, then installs without cargo" installs_from_the_archive
check "archive: make dist gives the same files without git" archive_reproduces_itself
check "archive: make names the missing build tools, and VERBS=no" names_missing_tools
check "archive: make demo VERBS=no needs neither pkg-config nor MPI" demo_needs_no_other_tools
check "archive: VERBS=no leaves verbs out, until the next plain make" verbs_can_be_switched
check "archive: DESTDIR and LIBDIR stage a system package" stages_a_system_package
check "archive: a prefix may have a space in it" installs_under_a_space
check "archive: make uninstall removes its own files only" uninstalls
check_installation archive

check "cmake: a program builds and runs against an installation that has been moved" cmake_builds_after_a_move
check "cmake: the checkout's build directory serves too" cmake_builds_against "$scratch/archive/build"
check "cmake: only a version that this release satisfies is found" cmake_checks_the_version
check "cmake: an installation that lacks a file is not found, and says which" cmake_names_a_missing_file
check "deb: make deb packs the expected files" deb_has_the_expected_files
check "deb: it depends on the packages of the libraries that it needs, and no others" deb_depends_on_what_it_needs
check "deb: dpkg installs it, a program runs on it, and dpkg removes it" deb_installs_and_is_removed
for program in photon-info photon-perf photon-run; do
  check "man: the page of $program says all that its --help does" man_page_agrees_with_help $program
done

check "rust: the ring builds in a crate that depends on this one by git URL" ring_builds_by_git_url
check "rust: that crate sees nothing but the safe interface" dependent_sees_no_internals
forget_repository

if [[ -e $checkout/.git ]]; then
  check "the archive has every file that git has" archive_is_complete
  check "clone: make install builds and installs, with CARGO_TARGET_DIR set" installs_from_a_clone
  check_installation clone
else
  skip "installing from a git clone" "this is not a git checkout"
fi

check "packages: nothing is installed if nothing is missing" installs_nothing_needlessly
check "packages: what is missing is announced, then installed" announces_then_installs
check "packages: those of verbs are installed only for it" installs_for_a_feature
check "packages: sudo is used where it is allowed" installs_through_sudo
check "packages: without the right, the command is named" names_the_command
summarize packaging
