//! `PHOTON_EXCH_MPI`.

use super::{Exchange, Place};
use crate::error::SetupError;

pub(super) fn open(_claimed: Option<Place>) -> Result<Box<dyn Exchange>, SetupError> {
    Err(SetupError::new("PHOTON_EXCH_MPI is not supported"))
}
