//! Telling Valgrind and the sanitizers what they cannot see, so that a correct program gets no
//! report. Without those tools, nothing here has any effect.

pub mod leaks;
pub mod sanitizers;
pub mod valgrind;
