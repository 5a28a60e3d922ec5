//! Stands for any other Rust static library in a program that links `libphoton.a`.

/// Returns 1 if this library's own runtime can still unwind.
#[unsafe(no_mangle)]
pub extern "C" fn other_library_catches_a_panic() -> i32 {
    std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(())))
        .is_err()
        .into()
}
