//! Reading the arguments of a join, each of which applies to some collectives and some ranks.

use std::ffi::c_int;

use super::arguments::{element_of, lend, lend_output};
use super::types::*;
use crate::error::Error;
use crate::job::{Pattern, Share};
use crate::numeric::{Element, Operator};

const IN_PLACE: usize = usize::MAX;

/// A buffer as the caller describes it.
#[derive(Clone, Copy)]
pub struct Data {
    pub address: usize,
    pub count: c_int,
    pub datatype: photon_datatype,
}

impl Data {
    /// The length in bytes, and the type.
    #[inline]
    fn measure(self) -> Result<(usize, Element), Error> {
        let count = usize::try_from(self.count)
            .map_err(|_| Error::Invalid { what: "the count", value: self.count })?;
        element_of(self.datatype).map(|element| (count * element.size(), element))
    }
}

#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    pub input: Data,
    pub output: Data,
    pub root: c_int,
    /// Programs pass anything where there is no operation, so it is read only on demand.
    pub operator: &'a dyn Fn() -> Option<photon_coll_op>,
}

/// The number of `kind`, if it is a collective.
#[inline]
pub fn kind_of(kind: photon_coll) -> Result<u32, Error> {
    match kind {
        PHOTON_COLL_BARRIER..=PHOTON_COLL_ISCAN | PHOTON_COLL_BCAST..=PHOTON_COLL_ALLGATHER => {
            Ok(kind as u32)
        }
        _ => Err(Error::Invalid { what: "the kind of collective", value: kind }),
    }
}

impl Arguments<'_> {
    /// What the member at `position` of `size` brings to a collective of that `kind`.
    ///
    /// # Safety
    /// The buffers must be as long as that needs, and the output must last until it ends.
    #[inline]
    pub unsafe fn share(
        self,
        kind: u32,
        (position, size): (usize, usize),
    ) -> Result<Share<'static>, Error> {
        let root = || {
            let root = usize::try_from(self.root).ok().filter(|&root| root < size);
            root.ok_or(Error::Invalid { what: "the root", value: self.root })
        };
        let kind = kind as photon_coll;
        let is_blocking = !(PHOTON_COLL_IBARRIER..=PHOTON_COLL_ISCAN).contains(&kind);
        let (pattern, gets_result) = match kind {
            PHOTON_COLL_REDUCE => (Pattern::Reduce { root: root()? }, position == root()?),
            PHOTON_COLL_ALLREDUCE | PHOTON_COLL_IALLREDUCE => (Pattern::Allreduce, true),
            PHOTON_COLL_SCAN | PHOTON_COLL_ISCAN => (Pattern::Scan, true),
            PHOTON_COLL_BCAST => (Pattern::Broadcast { root: root()? }, position != root()?),
            PHOTON_COLL_GATHER => (Pattern::Gather { root: root()? }, position == root()?),
            PHOTON_COLL_ALLGATHER => (Pattern::Allgather, true),
            _ => {
                let pattern = Pattern::Barrier;
                return Ok(Share {
                    pattern,
                    is_blocking,
                    len: 0,
                    input: None,
                    output: None,
                    element: None,
                    operator: None,
                });
            }
        };
        let Self { input, output, .. } = self;
        let gathers = matches!(pattern, Pattern::Gather { .. } | Pattern::Allgather);
        let is_in_place = input.address == IN_PLACE;
        // In place, MPI's gathers ignore what describes the input. Its reductions have one count.
        let (len, element) = match input.measure() {
            _ if is_in_place && gathers && gets_result => output.measure()?,
            Ok((0, _)) | Err(_) if is_in_place && output.measure().is_ok() => output.measure()?,
            measured => measured?,
        };
        if gathers && gets_result && output.measure()?.0 != len {
            return Err(Error::Collective(
                "the lengths to send and to receive from each rank differ",
            ));
        }
        let (from, into, result_len) = match pattern {
            Pattern::Broadcast { .. } if is_in_place => (output.address, output.address, len),
            Pattern::Broadcast { .. } => (input.address, input.address, len),
            _ if !is_in_place => {
                (input.address, output.address, if gathers { len * size } else { len })
            }
            _ if !gathers || output.address == 0 => (output.address, output.address, len),
            _ => (output.address.wrapping_add(position * len), output.address, len * size),
        };
        let operator = match pattern {
            Pattern::Reduce { .. } | Pattern::Allreduce | Pattern::Scan => {
                let code = (self.operator)().ok_or(Error::Null("the operation"))?;
                let operator = Operator::from_repr(code as u32);
                let operator =
                    operator.ok_or(Error::Invalid { what: "the operation", value: code })?;
                element
                    .combiner(operator)
                    .ok_or(Error::Collective("the operation makes no sense for that type"))?;
                Some(operator)
            }
            _ => None,
        };
        let has_input = !(matches!(pattern, Pattern::Broadcast { .. }) && gets_result);
        // SAFETY: the caller's condition.
        let (input, output) = unsafe {
            (
                has_input.then(|| lend(from, len as u64, "the input")).transpose()?,
                gets_result
                    .then(|| lend_output(into, result_len as u64, "the output"))
                    .transpose()?,
            )
        };
        Ok(Share { pattern, is_blocking, len, input, output, element: Some(element), operator })
    }
}
