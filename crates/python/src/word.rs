//! The names by which Python chooses an atomic, a comparison and the type of their word.

use photon::{Comparison, Update};
use pyo3::Borrowed;
use pyo3::prelude::*;

use crate::error::invalid;

/// An argument that is one of a few names.
pub struct Named<T>(pub T);

pub trait Choice: Copy + 'static {
    const NAMES: &[(&str, Self)];
}

impl<T: Choice> FromPyObject<'_, '_> for Named<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        choose(object.py(), &object.extract::<String>()?).map(Self)
    }
}

pub fn choose<T: Choice>(py: Python<'_>, text: &str) -> PyResult<T> {
    T::NAMES.iter().find(|(name, _)| *name == text).map(|&(_, it)| it).ok_or_else(|| {
        let names = Vec::from_iter(T::NAMES.iter().map(|(name, _)| *name)).join(", ");
        invalid(py, format_args!("{text:?} is not one of: {names}"))
    })
}

impl Choice for Update {
    const NAMES: &[(&str, Self)] = &[
        ("add", Self::Add),
        ("min", Self::Min),
        ("max", Self::Max),
        ("and", Self::And),
        ("or", Self::Or),
        ("xor", Self::Xor),
        ("swap", Self::Swap),
    ];
}

impl Choice for Comparison {
    const NAMES: &[(&str, Self)] = &[
        ("==", Self::Equal),
        ("!=", Self::NotEqual),
        ("<", Self::Less),
        ("<=", Self::LessOrEqual),
        (">", Self::Greater),
        (">=", Self::GreaterOrEqual),
    ];
}

#[derive(Clone, Copy)]
pub enum WordType {
    I32,
    U32,
    I64,
    U64,
}

impl Choice for WordType {
    const NAMES: &[(&str, Self)] =
        &[("int32", Self::I32), ("uint32", Self::U32), ("int64", Self::I64), ("uint64", Self::U64)];
}

/// Evaluates `body` with each of the Python integers `values` converted to the type `dtype`.
macro_rules! with_words {
    ($dtype:expr, |$($values:ident),+| $body:expr) => {
        match $dtype {
            WordType::I32 => with_words!(@as i32, $($values)+, $body),
            WordType::U32 => with_words!(@as u32, $($values)+, $body),
            WordType::I64 => with_words!(@as i64, $($values)+, $body),
            WordType::U64 => with_words!(@as u64, $($values)+, $body),
        }
    };
    (@as $word:ty, $($values:ident)+, $body:expr) => {{
        $(let Int::<$word>($values) = $values.extract()?;)+
        $body
    }};
}

pub(crate) use with_words;
