//! The types of element that reductions and atomics combine, and how.

#![forbid(unsafe_code)]

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Sub};

use rustc_apfloat::Float;
use strum::FromRepr;

/// C's `long double`, in software, since Rust has no such type.
#[cfg(target_arch = "x86_64")]
type LongDouble = rustc_apfloat::ieee::X87DoubleExtended;
#[cfg(not(target_arch = "x86_64"))]
type LongDouble = rustc_apfloat::ieee::Quad;

/// A type of element. The numbers are those of `photon_datatype`, and go on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u32)]
pub enum Element {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    Float,
    Double,
    FloatComplex,
    DoubleComplex,
    LongDouble,
    LongDoubleComplex,
}

/// A way to combine two elements. The numbers are those of `photon_coll_op`, and go on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u32)]
pub enum Operator {
    Sum = 1,
    Min = 2,
    Max = 3,
    Product = 4,
    And = 6,
    Or = 7,
    Xor = 8,
}

/// Replaces each element of the first operand with its combination with that of the second.
pub type Combine = fn(&mut [u8], &[u8]);

impl Element {
    /// Its size in bytes.
    #[inline]
    pub fn size(self) -> usize {
        // An array that is not a constant would be built on the stack in every call.
        const SIZES: &[u8; 14] = &[1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 8, 16, 16, 32];
        SIZES[self as usize].into()
    }

    /// Whether processors can change one atomically: it is real, and at most 8 bytes.
    pub fn can_be_atomic(self) -> bool {
        self as u8 <= Self::Double as u8
    }

    /// Whether it is an integer of 32 or 64 bits, for which processors have atomic instructions.
    #[inline]
    pub fn is_word(self) -> bool {
        matches!(self, Self::I32 | Self::U32 | Self::I64 | Self::U64)
    }

    /// How `operator` combines these, if it makes sense for them.
    pub fn combiner(self, operator: Operator) -> Option<Combine> {
        match self {
            Self::I8 => integer::<i8>(operator),
            Self::U8 => integer::<u8>(operator),
            Self::I16 => integer::<i16>(operator),
            Self::U16 => integer::<u16>(operator),
            Self::I32 => integer::<i32>(operator),
            Self::U32 => integer::<u32>(operator),
            Self::I64 => integer::<i64>(operator),
            Self::U64 => integer::<u64>(operator),
            Self::Float => real::<f32>(operator),
            Self::Double => real::<f64>(operator),
            Self::FloatComplex => number::<Complex<f32>>(operator),
            Self::DoubleComplex => number::<Complex<f64>>(operator),
            Self::LongDouble => real::<LongDouble>(operator),
            Self::LongDoubleComplex => number::<Complex<LongDouble>>(operator),
        }
    }
}

/// The arithmetic that every type of element has. That of integers wraps on overflow.
trait Number: Copy {
    const SIZE: usize;

    fn read(bytes: &[u8]) -> Self;
    fn write(self, bytes: &mut [u8]);
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

macro_rules! primitives {
    ($($name:ty),* => $plus:ident, $minus:ident, $times:ident) => {$(
        impl Number for $name {
            const SIZE: usize = size_of::<Self>();

            fn read(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().expect("an element has its size"))
            }

            fn write(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }

            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }

            fn minus(self, other: Self) -> Self {
                self.$minus(other)
            }

            fn times(self, other: Self) -> Self {
                self.$times(other)
            }
        }
    )*};
}

primitives!(i8, u8, i16, u16, i32, u32, i64, u64, u128 => wrapping_add, wrapping_sub, wrapping_mul);
primitives!(f32, f64 => add, sub, mul);

/// Its padding is not read, and is written as zeroes.
impl Number for LongDouble {
    const SIZE: usize = u128::SIZE;

    fn read(bytes: &[u8]) -> Self {
        Self::from_bits(u128::read(bytes) & u128::MAX >> (u128::BITS as usize - Self::BITS))
    }

    fn write(self, bytes: &mut [u8]) {
        self.to_bits().write(bytes);
    }

    fn plus(self, other: Self) -> Self {
        (self + other).value
    }

    fn minus(self, other: Self) -> Self {
        (self - other).value
    }

    fn times(self, other: Self) -> Self {
        (self * other).value
    }
}

#[derive(Clone, Copy)]
struct Complex<T>(T, T);

impl<T: Number> Number for Complex<T> {
    const SIZE: usize = 2 * T::SIZE;

    fn read(bytes: &[u8]) -> Self {
        Self(T::read(&bytes[..T::SIZE]), T::read(&bytes[T::SIZE..]))
    }

    fn write(self, bytes: &mut [u8]) {
        self.0.write(&mut bytes[..T::SIZE]);
        self.1.write(&mut bytes[T::SIZE..]);
    }

    fn plus(self, other: Self) -> Self {
        Self(self.0.plus(other.0), self.1.plus(other.1))
    }

    fn minus(self, other: Self) -> Self {
        Self(self.0.minus(other.0), self.1.minus(other.1))
    }

    fn times(self, Self(real, imaginary): Self) -> Self {
        Self(
            self.0.times(real).minus(self.1.times(imaginary)),
            self.0.times(imaginary).plus(self.1.times(real)),
        )
    }
}

#[inline(always)]
fn each<T: Number>(left: &mut [u8], right: &[u8], combine: impl Fn(T, T) -> T) {
    for (left, right) in left.chunks_exact_mut(T::SIZE).zip(right.chunks_exact(T::SIZE)) {
        combine(T::read(left), T::read(right)).write(left);
    }
}

fn number<T: Number>(operator: Operator) -> Option<Combine> {
    match operator {
        Operator::Sum => Some(|left, right| each(left, right, T::plus)),
        Operator::Product => Some(|left, right| each(left, right, T::times)),
        _ => None,
    }
}

fn real<T: Number + PartialOrd>(operator: Operator) -> Option<Combine> {
    match operator {
        Operator::Min => Some(|left, right| each(left, right, |a: T, b| if b < a { b } else { a })),
        Operator::Max => Some(|left, right| each(left, right, |a: T, b| if b > a { b } else { a })),
        _ => number::<T>(operator),
    }
}

fn integer<T: Number + PartialOrd>(operator: Operator) -> Option<Combine> {
    match operator {
        Operator::And => Some(|left, right| each(left, right, u8::bitand)),
        Operator::Or => Some(|left, right| each(left, right, u8::bitor)),
        Operator::Xor => Some(|left, right| each(left, right, u8::bitxor)),
        _ => real::<T>(operator),
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    fn combined(element: Element, operator: Operator, left: &[u8], right: &[u8]) -> Vec<u8> {
        let mut left = left.to_vec();
        element.combiner(operator).unwrap()(&mut left, right);
        left
    }

    #[test]
    fn integers_wrap_and_compare_by_their_own_sign() {
        assert_eq!(combined(Element::I8, Operator::Sum, &[127, 1], &[1, 255]), [128, 0]);
        assert_eq!(combined(Element::I8, Operator::Min, &[1], &[255]), [255]);
        assert_eq!(combined(Element::U8, Operator::Min, &[1], &[255]), [1]);
    }

    #[test]
    fn complex_numbers_multiply_and_have_no_order() {
        let product = combined(
            Element::DoubleComplex,
            Operator::Product,
            [1.0, 2.0].as_bytes(),
            [3.0, 4.0].as_bytes(),
        );
        assert_eq!(product, [-5.0, 10.0_f64].as_bytes());
        assert!(Element::FloatComplex.combiner(Operator::Max).is_none());
        assert!(Element::Double.combiner(Operator::Or).is_none());
    }

    #[test]
    fn long_doubles_keep_their_precision() {
        let bytes = |value| LongDouble::from_u128(value).value.to_bits().to_ne_bytes();
        assert_eq!(
            combined(Element::LongDouble, Operator::Sum, &bytes(1 << 62), &bytes(1)),
            bytes((1 << 62) + 1)
        );
    }
}
