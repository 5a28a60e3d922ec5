//! Tells the linker how to make `libphoton.so.0`.

const LINKER_OPTIONS: [&str; 3] = [
    "-soname,libphoton.so.0",
    // The progress thread and the thread-local destructors must not lose their code to dlclose.
    "-z,nodelete",
    // Lazy binding saves every vector register on the stack, and callers have little stack.
    "-z,now",
];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    for option in LINKER_OPTIONS {
        println!("cargo::rustc-link-arg-cdylib=-Wl,{option}");
    }
    // With a private copy of the unwinder, the library does not need libgcc_s.
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|env| env == "gnu") {
        println!("cargo::rustc-link-lib=static:-bundle,+whole-archive=gcc_eh");
    }
}
