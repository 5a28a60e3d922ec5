//! Closing an endpoint: delivering what was sent, and then ending the connection.

use std::time::{Duration, Instant};

use super::report::Ending;
use super::session::Token;
use super::window::Windows;
use super::{Endpoint, Error};
use crate::error::Fault;
use crate::log;
use crate::rma::{Access, Client};
use crate::sys::lock::wait_until;

/// Nothing depends on the goodbye but the words of the peer's errors.
const WAIT_FOR_GOODBYE: Duration = Duration::from_secs(1);

impl Endpoint {
    /// Delivers what was accepted, ends the connection and takes every window back.
    pub fn close(&self) -> Result<(), Error> {
        self.start_closing();
        let (ending, loss) = self.finish_closing();
        self.endpoints().log.deliver_for(self.logger());
        // A peer that has gone can be sent nothing, so that is not this call's failure.
        loss.filter(|_| ending.fault != Fault::Died).map_or(Ok(()), Err)
    }

    /// Takes on nothing new, stops writing to the program's memory where it can, and has a goodbye
    /// follow the messages that were accepted.
    pub(super) fn start_closing(&self) {
        let connection = &mut *self.lock();
        if !std::mem::replace(&mut connection.session.is_closing, true) {
            connection.session.incoming.clear();
            let has_messages = !connection.session.outgoing.is_empty();
            connection.session.transfers.stop_for_close(has_messages);
            connection.link.discard_outputs();
            connection.restart_stall_clock();
            connection.has_changed = true;
            // It fails if the connection has ended.
            let _ = connection.post(Access::Goodbye.into(), Token::Goodbye);
        }
    }

    /// Waits for as long as the peer keeps taking messages, and then ends the connection. No event
    /// says when the peer's host has acknowledged, so this polls.
    fn finish_closing(&self) -> (Ending, Option<Error>) {
        let (mut fault, mut delivered_at) = (Fault::Left, None);
        wait_until(|| {
            self.endpoints().progress();
            let connection = &mut *self.lock();
            connection.update_deliveries();
            if connection.drain() {
                return true;
            }
            if connection.session.outgoing.is_empty() {
                return delivered_at.get_or_insert_with(Instant::now).elapsed()
                    > WAIT_FOR_GOODBYE.min(self.timeout);
            }
            let is_stalled = connection.stalled_for() >= Some(self.timeout);
            fault = if is_stalled { Fault::Silent } else { Fault::Left };
            is_stalled
        });
        let mut connection = self.lock();
        connection.hang_up(fault);
        let session = &mut connection.session;
        session.windows = Windows::default();
        let ending = session.ending.expect("the connection has just ended");
        let loss = session.reporter.loss(ending);
        drop(connection);
        self.endpoints().hang_up(self.id);
        (ending, loss)
    }

    /// The second half of a close at exit.
    pub(super) fn finish_exiting(&self) {
        self.finish_closing().1.into_iter().for_each(|loss| log!(Error, "at exit: {loss}"));
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // Nobody is left to hear of a failure, but the log.
        let _ = self.close();
        self.endpoints().release(self.id);
    }
}
