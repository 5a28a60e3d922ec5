//! `PHOTON_EXCH_TCP`.

use super::{Exchange, Place};
use crate::error::SetupError;
use crate::settings::Settings;

pub(super) fn open(_: Option<Place>, _: &Settings) -> Result<Box<dyn Exchange>, SetupError> {
    Err(SetupError::new("PHOTON_EXCH_TCP is not supported"))
}
