# shellcheck shell=bash
# Tests of make's own targets, for run.sh.
# shellcheck disable=SC2154 # run.sh sets the variables.

# forbidding COMMAND...: prints a PATH on which these commands fail, and leave a mark.
forbidding() {
  local directory command
  directory=$(mktemp -d -p "$scratch")
  for command; do
    printf '#!/bin/sh\ntouch "%s"\nexit 1\n' "$scratch/forbidden-$command" >"$directory/$command"
    chmod +x "$directory/$command"
  done
  echo "$directory:$PATH"
}

nothing_forbidden_ran() { fails compgen -G "$scratch/forbidden-*"; }

# reuse_dependencies COMPILED SOURCE TARGET_DIR: spares compiling others' crates again. Ours start afresh.
reuse_dependencies() {
  mkdir -p "$3"
  cp -a "$1" "$3/release"
  cargo clean --manifest-path "$2/Cargo.toml" --target-dir "$3" --release \
    -p photon -p libphoton -p photon-programs -p photon-verbs-sys
  fails compgen -G "$3/release/deps/libphoton*"
}

make_in() { timeout 900 make -C "$@"; }

files_under() { find "$1" ! -type d -printf '%P\n' | sort; }

# holds_an_installation PREFIX LIBDIR_WITHIN_IT
holds_an_installation() {
  printf '%s\n' bin/photon-{info,perf,run} include/photon{,_api,_atomics,_attributes,_collectives,_config}.h \
    include/photon_{endpoint,ext,handles,io,late,wc}.h \
    "$2"/{libphoton.{a,so,so.0,so.0.0.0},pkgconfig/photon.pc,cmake/Photon/PhotonConfig{,Version}.cmake} \
    share/man/man1/photon-{info,perf,run}.1 | sort | diff - <(files_under "$1")
  [[ $(readlink "$1/$2/libphoton.so" "$1/$2/libphoton.so.0" | uniq) == libphoton.so.0.0.0 ]]
  [[ -z $(find "$1" ! -perm -o=r) ]]
}

installs_from_the_archive() {
  make_in "$checkout" dist BUILD="$scratch/dist"
  mkdir archive
  tar -xf dist/photon-*.tar.gz -C archive --strip-components=1
  reuse_dependencies "$compiled_dependencies" archive archive/target
  PATH=$(forbidding apt-get sudo git) make_in archive -j 4

  # As under sudo: there is no cargo, and files written to the tree would be root's.
  touch built
  PATH=$(forbidding apt-get sudo cargo) make_in archive install PREFIX="$scratch/archive-prefix"
  [[ -z $(find archive -newer built) ]]
  nothing_forbidden_ran
}

installs_from_a_clone() {
  git clone --quiet "$checkout" clone
  reuse_dependencies archive/target/release clone elsewhere
  CARGO_TARGET_DIR=$scratch/elsewhere PATH=$(forbidding apt-get sudo) \
    make_in clone install PREFIX="$scratch/clone-prefix"
  [[ ! -e clone/target && -z $(git -C clone status --porcelain) ]]
  nothing_forbidden_ran
  # What was installed must not depend on where it was built.
  rm -rf clone elsewhere
}

archive_listing() { tar -tf "$1"/photon-*.tar.gz | cut -d / -f 2- | sort; }

archive_is_complete() {
  git -C "$checkout" ls-files | sort | comm -23 - <(archive_listing dist) | fails grep .
}

archive_reproduces_itself() {
  make_in archive dist
  diff <(archive_listing dist) <(archive_listing archive/build)
}

# make_says_it_lacks PACKAGES VARIABLE=VALUE...: the variables hide tools from a fresh build.
make_says_it_lacks() {
  PATH=$(forbidding apt-get sudo cargo) \
    fails env "${@:2}" make -C archive BUILD="$scratch/unbuilt" 2>lacks.log
  grep "apt-get install $1$" lacks.log
  grep "make VERBS=no" lacks.log
  nothing_forbidden_ran
}

names_missing_tools() {
  make_says_it_lacks pkg-config PKG_CONFIG=absent
  make_says_it_lacks "libibverbs-dev librdmacm-dev" PKG_CONFIG_LIBDIR="$scratch/absent"
  make_says_it_lacks libclang-dev LIBCLANG_PATH="$scratch/absent"
}

# Follows the build with VERBS=no below.
verbs_can_be_switched() {
  grep libibverbs.so.1 archive-prefix/lib/libphoton.so
  fails grep libibverbs.so.1 archive/build/lib/libphoton.so
  PATH=$(forbidding cargo) make_in archive install PREFIX="$scratch/no-verbs-prefix"
  nothing_forbidden_ran
  make_in archive --dry-run | grep -x '.*cargo build --release *'
}

demo_needs_no_other_tools() {
  PATH=$(forbidding pkg-config mpicc mpirun mpiexec) make_in archive demo VERBS=no | tee demo.log
  grep -E 'latency +[0-9.]+ us' demo.log
  grep -E 'bandwidth +[0-9.]+ GB/s' demo.log
  nothing_forbidden_ran
}

stages_a_system_package() {
  (umask 077 && make_in archive install DESTDIR="$scratch/stage" PREFIX=/usr LIBDIR=/usr/lib64)
  holds_an_installation stage/usr lib64
  export PKG_CONFIG_LIBDIR=$scratch/stage/usr/lib64/pkgconfig
  [[ $(pkg-config --modversion photon) == 1.1 ]]
  [[ $(pkg-config --variable=libdir photon) == /usr/lib64 ]]
  [[ $(pkg-config --variable=includedir photon) == /usr/include ]]
  [[ $(pkg-config --libs photon) != *rpath* ]]
}

installs_under_a_space() {
  make_in archive install PREFIX="$scratch/my prefix"
  holds_an_installation "my prefix" lib
  # Like the shell in a makefile's recipe, xargs honours pkg-config's escapes.
  PKG_CONFIG_LIBDIR="$scratch/my prefix/lib/pkgconfig" pkg-config --cflags --libs photon |
    xargs cc archive/examples/demo.c -o spaced
  [[ $(ldd spaced) == *"/my prefix/lib/libphoton.so.0 "* ]]
}

uninstalls() {
  make_in archive install DESTDIR="$scratch/removed"
  holds_an_installation removed/usr/local lib
  touch removed/usr/local/lib/libother.so
  make_in archive uninstall DESTDIR="$scratch/removed"
  [[ $(files_under removed) == usr/local/lib/libother.so && ! -e removed/usr/local/lib/cmake/Photon ]]
  make_in archive uninstall DESTDIR="$scratch/removed"
}
